// Greedy decoding with onnxruntime-node, on an `ort` export. It needs no Python and no library of ours.
// Usage: npm install --ignore-scripts && node generate.js DIR PROMPT
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { Tokenizer } from "@huggingface/tokenizers";

process.env.ORT_DISABLE_TELEMETRY ??= "1"; // before onnxruntime loads
const { InferenceSession, Tensor } = await import("onnxruntime-node");

const NEW_TOKENS = 20;

const [folder, prompt] = process.argv.slice(2);
const readJson = (name) => JSON.parse(readFileSync(join(folder, name), "utf8"));
const tokenizer = new Tokenizer(readJson("tokenizer.json"), readJson("tokenizer_config.json"));
const session = await InferenceSession.create(join(folder, "model.onnx"), { logSeverityLevel: 3 });
const ids = tokenizer.encode(prompt).ids;
const [bos] = tokenizer.encode("").ids;
if (ids[0] === bos && ids[1] === bos) ids.shift(); // the prompt brought its own BOS

// Empty caches grow as they come back from each run.
const feeds = {};
for (const { name, shape } of session.inputMetadata) {
  if (name.startsWith("past_key_values")) {
    feeds[name] = new Tensor("float32", [], [1, shape[1], 0, shape[3]]);
  }
}

const row = (numbers) => new Tensor("int64", BigInt64Array.from(numbers, BigInt), [1, numbers.length]);
for (let step = 0, cached = 0; step < NEW_TOKENS; step++) {
  feeds.input_ids = row(ids.slice(cached));
  feeds.position_ids = row([...ids.keys()].slice(cached));
  feeds.attention_mask = row(ids.map(() => 1));
  const { logits, ...presents } = await session.run(feeds);
  for (const [name, cache] of Object.entries(presents)) {
    feeds[name.replace("present", "past_key_values")] = cache;
  }
  cached = ids.length;
  ids.push(logits.data.reduce((best, logit, id, all) => (logit > all[best] ? id : best), 0));
}

const asWritten = { skip_special_tokens: true, clean_up_tokenization_spaces: false };
console.log(tokenizer.decode(ids.slice(-NEW_TOKENS), asWritten));
