// Runs on the audio thread, and hands the page a tenth of a second of 16-bit samples at a time.
registerProcessor("microphone", class extends AudioWorkletProcessor {
  samples = [];

  process([[channel = []]]) {
    for (const sample of channel) this.samples.push(32767 * Math.max(-1, Math.min(1, sample)));
    if (this.samples.length >= sampleRate / 10) this.port.postMessage(Int16Array.from(this.samples.splice(0)));
    return true;
  }
});
