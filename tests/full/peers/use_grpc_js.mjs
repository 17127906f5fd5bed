// The gRPC contract as Node's client sees it. Arguments: address, protos folder, CA file, key, pid.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const [address, protos, caFile, key, serverPid] = process.argv.slice(2);
const files = ["open_inference.proto", "standard/health.proto", "standard/reflection.proto"];
const loaded = grpc.loadPackageDefinition(
  protoLoader.loadSync(files, { includeDirs: [protos], keepCase: true, enums: String }),
);
const tls = grpc.credentials.createSsl(readFileSync(caFile));
const named = { "grpc.ssl_target_name_override": "localhost", "grpc.enable_http_proxy": 0 };
const connect = (Service, options) => new Service(address, tls, { ...named, ...options });
const client = connect(loaded.inference.GRPCInferenceService);
const keyed = new grpc.Metadata();
keyed.set("authorization", `Bearer ${key}`);

const tensor = (model_name, name, datatype, array, id) => ({
  model_name,
  id,
  inputs: [{ name, datatype, shape: [array.length] }],
  raw_input_contents: [Buffer.from(array.buffer)],
});
const echo = (array, id) => tensor("echo_float", "x", "FP32", array, id);
const loop = (steps) => tensor("loop", "steps", "INT64", BigInt64Array.of(steps));

function infer(request, { via = client, metadata = keyed, ...options } = {}) {
  let call;
  const ended = new Promise((resolve) => {
    call = via.ModelInfer(request, metadata, options, (error, reply) => resolve(error ?? reply));
  });
  return Object.assign(ended, { cancel: () => call.cancel() });
}

const large = Float32Array.from({ length: 200_000 }, (_, index) => index % 7);
for (const algorithm of [0, 1, 2]) {
  const options = { "grpc.default_compression_algorithm": algorithm };
  const via = connect(loaded.inference.GRPCInferenceService, options);
  const reply = await infer(echo(large), { via });
  assert.deepEqual(reply.raw_output_contents, [Buffer.from(large.buffer)]);
  const tooLarge = await infer(echo(new Float32Array(300_000)), { via });
  assert.equal(tooLarge.code, grpc.status.RESOURCE_EXHAUSTED);
  via.close();
}
const keyless = await infer(echo(large), { metadata: new grpc.Metadata() });
assert.equal(keyless.code, grpc.status.UNAUTHENTICATED);
assert.match((await infer({ model_name: "100% é" })).details, /unknown model '100% é'/);

// The model runs one request at a time, so its last answer shows that the others were stopped.
const late = await infer(loop(2n ** 62n), { deadline: Date.now() + 300 });
assert.equal(late.code, grpc.status.DEADLINE_EXCEEDED);
const cancelled = infer(loop(2n ** 62n));
await infer(echo(large));
cancelled.cancel();
assert.equal((await cancelled).code, grpc.status.CANCELLED);
assert.ok((await infer(loop(1n), { deadline: Date.now() + 20_000 })).outputs);

const stream = client.ModelStreamInfer(keyed);
for (let id = 0; id < 200; id++) stream.write(echo(Float32Array.of(id), String(id)));
stream.end();
const streamed = await stream.toArray();
assert.equal(streamed.length, 200);
for (const { infer_response: reply } of streamed) {
  assert.equal(reply.raw_output_contents[0].readFloatLE(), Number(reply.id));
}

const reflection = connect(loaded.grpc.reflection.v1.ServerReflection).ServerReflectionInfo(keyed);
reflection.end({ list_services: "" });
const [{ list_services_response: listed }] = await reflection.toArray();
assert.ok(listed.service.some(({ name }) => name === "inference.GRPCInferenceService"));

const watch = connect(loaded.grpc.health.v1.Health).Watch({});
assert.equal((await once(watch, "data"))[0].status, "SERVING");
const inFlight = infer(loop(1_000_000n));
await infer(echo(large));
const heard = once(watch, "data");
process.kill(Number(serverPid), "SIGTERM");
assert.equal((await heard)[0].status, "NOT_SERVING");
assert.equal((await inFlight).raw_output_contents[0].readFloatLE(), 1_000_000);
console.log("done");
process.exit(0);
