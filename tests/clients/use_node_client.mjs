// Run by test_node.py: `node use_node_client.mjs CASE JSON`.

import assert from "node:assert/strict";
import { createReadStream, readFileSync } from "node:fs";
import { open } from "node:fs/promises";
import http from "node:http";
import { pathToFileURL } from "node:url";

import { Client, tensor } from "onnxserve-client";

const oneStep = { steps: tensor(BigInt64Array.of(1n)) };
const bytesOf = ({ data }) => Buffer.from(data.buffer, data.byteOffset, data.byteLength);

const cases = {
  async types({ client, tensors }) {
    const inputs = {};
    for (const [name, { type, shape, array, hex }] of Object.entries(tensors)) {
      const { buffer } = Uint8Array.from(Buffer.from(hex, "hex"));
      inputs[name] = { type, shape, data: new globalThis[array](buffer) };
    }
    assert.deepEqual(await client.predict("raw", inputs), inputs);
    // With text among the inputs, the reply uses typed fields.
    inputs.string = tensor(["", "a\0b", "\ufeffZürich 🚆"]);
    assert.deepEqual(await client.predict("typed", inputs), inputs);
  },

  async values({ client, a, b, product }) {
    const rows = (values) => tensor(Float32Array.from([0, ...values]).subarray(1), [1, 3]);
    const options = { outputs: ["product"], version: 1 };
    const outputs = await client.predict("arithmetic", { a: rows(a), b: rows(b) }, options);
    assert.deepEqual(Object.keys(outputs), ["product"]);
    assert.equal(bytesOf(outputs.product).toString("hex"), product);

    const last = tensor(Float32Array.of(1, 2));
    assert.deepEqual((await client.predict("sequence", { items: [], last })).longer, [last]);
    assert.equal((await client.predict("optional", { x: null })).same, null);
    const features = { keys: tensor(["c", "a"]), values: last };
    assert.deepEqual([...(await client.predict("vectorizer", { features })).y.data], [2, 0, 1]);
    const { y } = await client.predict("filled", { shape: tensor(BigInt64Array.of(2n ** 21n)) });
    assert.equal(y.data.byteLength, 8 * 2 ** 20);
  },

  async bytes({ client }) {
    const file = { type: "bytes", shape: [2], data: [Buffer.of(255, 0), Buffer.from("a")] };
    assert.deepEqual(await client.predict("echo", { file }), { file });
  },

  async sequences({ client }) {
    const x = tensor(Int32Array.of(5), [1, 1]);
    const add = async (sequence) => (await client.predict("total", { x }, { sequence })).y.data[0];
    assert.equal(await add({ id: 7, start: true }), 5);
    assert.equal(await add({ id: "7", number: 2 }), 10);
    await assert.rejects(add({ id: 7, number: 2 }), { code: "FAILED_PRECONDITION" });
    for (const id of ["7 ", "", "é", 2 ** 53, undefined]) await assert.rejects(add({ id }), TypeError);
    assert.equal(await add({ id: 7, end: true }), 15);
    await assert.rejects(add({ id: 7 }), { code: "INVALID_ARGUMENT", message: /has ended/ });
  },

  async refusals({ client }) {
    const echo = (x, options) => client.predict("echo_float", { x }, options);
    const double = tensor(Float64Array.of(1));
    await assert.rejects(echo(double), {
      code: "INVALID_ARGUMENT",
      message: /float64/,
      requestId: /./,
    });
    await assert.rejects(echo(double, { version: 2 }), { code: "NOT_FOUND" });
    await assert.rejects(echo(tensor(new Float32Array(2 ** 21))), { code: "RESOURCE_EXHAUSTED" });
    const inexact = [[1], tensor([1]), Float32Array.of(1), { ...double, type: "float32" }];
    for (const x of [
      ...inexact,
      tensor(["\ud800"]),
      tensor(Float32Array.of(1), [1.5]),
      undefined,
    ]) {
      await assert.rejects(echo(x), { name: "TypeError", message: /input 'x'/ });
    }
    await assert.rejects(echo(double, { timeoutMs: NaN }), { name: "TypeError" });
    await assert.rejects(client.predict("echo_float", double), { message: /by input name/ });
    await echo(tensor(Float32Array.of(1)), { timeoutMs: Number.MAX_SAFE_INTEGER, outputs: "x" });
    const endless = { steps: tensor(BigInt64Array.of(2n ** 62n)) };
    await assert.rejects(client.predict("loop", endless, { timeoutMs: 200 }), {
      code: "DEADLINE_EXCEEDED",
    });
  },

  async overload({ url }) {
    await assert.rejects(new Client(url, { retries: 0 }).predict("loop", oneStep), {
      code: "UNAVAILABLE",
    });
    // Another process frees the model, and may take longer than the default retries last.
    const client = new Client(url, { retries: 20 });
    assert.equal((await client.predict("loop", oneStep)).total.data[0], 1);
  },

  async retryAfter() {
    const arrivals = [];
    const busy = http.createServer((request, reply) => {
      arrivals.push(Date.now());
      // The second pause would end after the deadline.
      const headers = { "retry-after": arrivals.length === 1 ? "1" : "30" };
      if (!request.url.startsWith("/silent")) reply.writeHead(503, headers).end();
    });
    await new Promise((resolve) => busy.listen(0, "127.0.0.1", resolve));
    const url = `http://127.0.0.1:${busy.address().port}`;
    await assert.rejects(new Client(url).embed("m", ["a"], { timeoutMs: 30_000 }), {
      code: "UNAVAILABLE",
    });
    assert.equal(arrivals.length, 2);
    assert.ok(arrivals[1] - arrivals[0] >= 1000);
    await assert.rejects(new Client(`${url}/silent`).embed("m", ["a"], { timeoutMs: 50 }), {
      code: "DEADLINE_EXCEEDED",
    });
    busy.close();
  },

  async crash({ client }) {
    const inputs = { a: tensor(Int32Array.of(-(2 ** 31), 0)), b: tensor(Int32Array.of(-1, -1)) };
    // A second attempt would have found no server, and said so.
    await assert.rejects(client.predict("divide", inputs), {
      code: "CONNECTION_FAILED",
      message: /^(?!No connection established)/,
    });
  },

  async tasks({ client, rest, red, scores }) {
    const run = (...given) => new Client(rest).runTask(...given);
    const assertScores = (labels, expected) => {
      assert.equal(labels.length, Object.keys(expected).length);
      for (const { label, score } of labels) assert.ok(Math.abs(score - expected[label]) < 1e-5);
    };
    assertScores(await run("moods", "a", { version: 1 }), scores.a);
    assertScores((await run("moods", ["a", "b"]))[0], scores.a);
    assertScores((await run("moods", [["a", "b"]]))[0], scores.pair);
    assertScores(await run("moods", { text: "a", text_pair: "b" }), scores.pair);
    assert.deepEqual([await run("names", "c"), await run("names", ["c"])], [[], [[]]]);

    const [bytes, url, file] = [readFileSync(red), pathToFileURL(red), await open(red)];
    const whole = [bytes, new Uint8Array(bytes).buffer, new Blob([bytes])];
    for (const picture of [...whole, url, file, createReadStream(red)]) {
      assertScores(await run("colours", picture), scores.red);
    }
    await file.close();
    const best = await run("colours", url, { top_k: 1 });
    assert.equal(best.length, 1);
    assert.deepEqual(await run("colours", [url], { top_k: 1 }), [best]);
    assert.deepEqual(await run("colours", [url, bytes], { top_k: 1 }), [best, best]);

    const code = "INVALID_ARGUMENT";
    await assert.rejects(run("colours", red), { code });
    await assert.rejects(run("moods", url), { code, message: /^model 'moods' takes text/ });
    await assert.rejects(run("colours", [url, bytes.subarray(0, 50)]), { code, message: /\[1\]/ });
    await assert.rejects(run("colours", url, { version: 2 }), { code: "NOT_FOUND" });
    await assert.rejects(run("colours", [url, red]), { message: /pathToFileURL/ });
    await assert.rejects(run("colours", new URL(rest)), { message: /only a file: URL/ });
    await assert.rejects(client.runTask("colours", url), { message: /http:\/\/ address/ });

    const { logits } = await client.predict("means", { pixels: tensor([bytes, bytes]) });
    assert.deepEqual([...logits.data].map(Math.round), [1, 0, 0, 1, 0, 0]);
  },

  async release({ client, rest, keys, picture }) {
    const x = tensor(new Float32Array(64).fill(1 / 64), [1, 64]);
    const fill = async (options) => (await client.predict("m", { x }, options)).y.data[0];
    const tint = async (options) =>
      (await new Client(rest).runTask("tints", Buffer.from(picture, "hex"), options))[0];
    assert.deepEqual([await fill({ version: "new" }), await tint({ version: "new" })], [2, 2]);
    const tints = new Set();
    for (const [routingKey, version] of Object.entries(keys)) {
      assert.equal(await fill({ routingKey }), version);
      const first = await tint({ routingKey });
      assert.equal(await tint({ routingKey }), first);
      tints.add(first);
    }
    assert.deepEqual([...tints].sort(), [1, 2]);
    await assert.rejects(fill({ version: "old" }), { message: /no version or label 'old'/ });
    await assert.rejects(fill({ routingKey: "Zoë" }), TypeError);
  },

  async access({ grpcs, https, folder, vector }) {
    const [ca, cert, key] = ["ca.pem", "client.pem", "client.key"].map((name) =>
      readFileSync(`${folder}/${name}`),
    );
    const predict = async (options) =>
      (await new Client(grpcs, options).predict("scalar", { x: tensor(Float32Array.of(2), []) })).y
        .data;
    const embed = async (options) => (await new Client(https, options).embed("words", ["a b"]))[0];
    for (const [call, expected] of [
      [predict, [-2]],
      [embed, vector],
    ]) {
      const actual = await call({ apiKey: "secret", tls: { ca, cert, key } });
      assert.ok(expected.every((value, at) => Math.abs(value - actual[at]) < 1e-6));
      await assert.rejects(call({ apiKey: "wrong", tls: { ca, cert, key } }), {
        code: "UNAUTHENTICATED",
      });
      for (const tls of [{ ca }, { cert, key }]) {
        await assert.rejects(call({ apiKey: "secret", tls }), { code: "CONNECTION_FAILED" });
      }
    }
  },
};

const given = JSON.parse(process.argv[3]);
await cases[process.argv[2]]({ ...given, client: given.url && new Client(given.url) });
console.log("done");
