// Transcribes files of raw 32-bit samples at 16 kHz with an export of Whisper:
// node transformers_js.mjs PROJECT EXPORT fp32|q8 FILE...
// PROJECT is a folder in which `npm install @huggingface/transformers` has run.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { resolve } from "node:path";

const [project, folder, dtype, ...files] = process.argv.slice(2);
const { env, pipeline } = createRequire(resolve(project, "package.json"))("@huggingface/transformers");
env.allowRemoteModels = false;
const options = { dtype, session_options: { intraOpNumThreads: 1 } };
const recognise = await pipeline("automatic-speech-recognition", resolve(folder), options);
for (const file of files) {
  const samples = new Float32Array(new Uint8Array(readFileSync(file)).buffer);
  const { text } = await recognise(samples, { language: "en" });
  console.log(`${file}\t${text.trim()}`);
}
