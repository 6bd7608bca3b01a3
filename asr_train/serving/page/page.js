const element = (id) => document.getElementById(id);
const say = (text) => (element("status").textContent = text);
const saying = (work) => (event) => work(event).catch((error) => say(error.message));
let stopRunning = () => {};
let commit = null; // ends the live transcription, while there is one

async function ask(path, options = {}) {
  const response = await fetch(path, { ...options, headers: { Authorization: `Bearer ${element("key").value}` } });
  if (response.status === 401) element("asks-for-key").hidden = false;
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

async function showModel() {
  element("model").textContent = (await ask("v1/models")).data[0].id;
  say("");
}

function startAnew() {
  stopRunning();
  element("transcript").replaceChildren();
  URL.revokeObjectURL(element("player").src);
  element("player").removeAttribute("src");
  element("player").load();
  element("player").hidden = true;
}

function addRow(seconds, text) {
  const row = element("transcript").insertRow();
  row.insertCell().textContent = `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(1).padStart(4, "0")}`;
  row.onclick = () => (element("player").currentTime = seconds);
  const cell = row.insertCell();
  cell.dir = "auto";
  cell.textContent = text;
  return cell;
}

async function transcribe(file) {
  if (!file) return;
  startAnew();
  const controller = new AbortController();
  stopRunning = () => controller.abort();
  const body = new FormData();
  body.set("file", file);
  body.set("response_format", "verbose_json");
  body.set("language", element("language").value);
  say(`Transcribing ${file.name}…`);
  const result = await ask("v1/audio/transcriptions", { method: "POST", body, signal: controller.signal });
  for (const segment of result.segments) addRow(segment.start, segment.text);
  if (result.text && !result.segments.length) addRow(0, result.text);
  element("player").src = URL.createObjectURL(file);
  element("player").hidden = false;
  say(result.text ? `Done. Language: ${result.language}.` : "No speech was found.");
}

async function listen() {
  if (!navigator.mediaDevices) throw new Error("A browser gives its microphone only to localhost or HTTPS.");
  startAnew();
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: { channelCount: 1 } });
  const context = new AudioContext();
  await context.audioWorklet.addModule("microphone.js");
  // A subprotocol may hold only some characters.
  const key = encodeURIComponent(element("key").value).replaceAll("(", "%28").replaceAll(")", "%29");
  const protocols = key ? ["realtime", `openai-insecure-api-key.${key}`] : ["realtime"];
  const socket = new WebSocket(new URL("v1/realtime", location.href).href.replace("http", "ws"), protocols);
  const send = (type, fields) => socket.send(JSON.stringify({ type, ...fields }));
  const capture = new AudioWorkletNode(context, "microphone");
  const cells = new Map();

  function stopMicrophone() {
    capture.port.onmessage = null;
    microphone.getTracks().forEach((track) => track.stop());
    if (context.state !== "closed") context.close();
    element("speak").textContent = "Speak";
    commit = null;
  }

  function stop(message) {
    socket.onclose = null;
    socket.close();
    stopMicrophone();
    say(message);
  }

  const handlers = {
    "session.created": () => {
      const format = { type: "audio/pcm", rate: context.sampleRate };
      const transcription = { language: element("language").value };
      send("session.update", { session: { type: "transcription", audio: { input: { format, transcription } } } });
    },
    "session.updated": () => {
      capture.port.onmessage = ({ data }) => {
        send("input_audio_buffer.append", { audio: btoa(String.fromCharCode(...new Uint8Array(data.buffer))) });
      };
      context.createMediaStreamSource(microphone).connect(capture);
      element("speak").textContent = "Stop";
      say("Listening…");
      commit = () => {
        stopMicrophone();
        send("input_audio_buffer.commit");
        send("input_audio_buffer.clear"); // its answer comes after the last words
      };
    },
    "input_audio_buffer.speech_started": (event) => cells.set(event.item_id, addRow(event.audio_start_ms / 1000, "")),
    "conversation.item.input_audio_transcription.delta": (event) => cells.get(event.item_id).append(event.delta),
    "input_audio_buffer.cleared": () => stop("Done."),
    error: (event) => stop(event.error.message),
  };
  socket.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    handlers[event.type]?.(event);
  };
  socket.onclose = () => stop("The server has closed the connection.");
  stopRunning = () => stop("");
}

element("file").onchange = saying((event) => transcribe(event.target.files[0]));
element("key").onchange = saying(showModel);
element("speak").onclick = saying(async () => (commit ? commit() : listen()));
document.ondragover = (event) => event.preventDefault();
document.ondrop = saying((event) => {
  event.preventDefault();
  return transcribe(event.dataTransfer.files[0]);
});
saying(showModel)();
