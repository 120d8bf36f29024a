// Print the first output of each ONNX file that is named, flattened, for the inputs on standard input.
const fs = require("fs");
const ort = require("onnxruntime-web");

(async () => {
  ort.env.wasm.numThreads = 1;
  const given = JSON.parse(fs.readFileSync(0, "utf8"));
  const results = [];
  for (const path of process.argv.slice(2)) {
    const session = await ort.InferenceSession.create(fs.readFileSync(path));
    const tensor = (rows) => new ort.Tensor("int64", BigInt64Array.from(rows.flat(), BigInt), [rows.length, rows[0].length]);
    const outputs = await session.run(Object.fromEntries(session.inputNames.map((name) => [name, tensor(given[name])])));
    results.push(Array.from(outputs[session.outputNames[0]].data));
  }
  console.log(JSON.stringify(results));
})();
