// Classifies one iris with the demo model.

import { Client, tensor } from "onnxserve-client";

const client = new Client(process.argv[2] ?? "grpc://localhost:50051");
const { inputs, outputs } = await client.metadata("iris");
for (const input of inputs) console.log(`${input.name}: ${input.type}`);

const measurements = tensor(Float32Array.of(5.1, 3.5, 1.4, 0.2), [1, 4]);
const { species, probabilities } = await client.predict("iris", { measurements });
console.log(`species: ${species.data[0]}`);
const { labels } = outputs.find((output) => output.name === "probabilities");
labels.forEach((label, at) => console.log(`  ${label}: ${probabilities.data[at].toFixed(3)}`));
client.close();
