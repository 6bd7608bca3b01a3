"use strict";
// Users' text reaches the page only as text nodes. A few clips are drawn at a time, so any number stays quick.
const { models, sets, groups, clips } = JSON.parse(document.getElementById("data").textContent);
const CLIPS_AT_A_TIME = 50;
const RIGHT_TO_LEFT = /^\P{L}*[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;
const byId = id => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// A cell such as "1.2 GB" or "+0.4 to +2.0" sorts by its first number.
function sortKey(cell) {
  const scale = cell.textContent.endsWith("GB") ? 1000 : 1;
  return cell.classList.contains("number") ? parseFloat(cell.textContent.replaceAll(",", "")) * scale : NaN;
}

function compareCells(one, other, direction) {
  const [first, second] = [sortKey(one), sortKey(other)];
  if (isNaN(first) !== isNaN(second)) return isNaN(first) ? 1 : -1;
  return direction * (first - second || one.textContent.localeCompare(other.textContent, undefined, { numeric: true }));
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => {
    const direction = heading.ariaSort === "ascending" ? -1 : 1;
    const body = heading.closest("table").tBodies[0];
    const column = heading.cellIndex;
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = direction > 0 ? "ascending" : "descending";
    const rows = [...body.rows].sort((one, other) => compareCells(one.cells[column], other.cells[column], direction));
    for (const row of rows) body.append(row);
  });
}

// Each order gives a clip a number, and the highest come first.
const orders = [["disagreement", clip => clip.disagreement]];
models.forEach((model, place) => {
  const gain = clip => (clip.heard[0] && clip.heard[place] ? clip.errors[0] - clip.errors[place] : 0);
  if (place) orders.push([`what ${model} mends`, gain], [`what ${model} breaks`, clip => -gain(clip)]);
  orders.push([`errors of ${model}`, clip => clip.errors[place]]);
});
orders.push(["the order of the data", () => 0]);

function fill(select, labels, withAll) {
  if (withAll) select.add(new Option("all", -1));
  labels.forEach((label, place) => select.add(new Option(label, place)));
  select.parentElement.hidden = labels.length < 2;
}

// Slot 2n + 1 is the reference's unit n, and slot 2n the gap before it. `heard` has only the slots that are wrong.
function column(clip, slot) {
  const said = slot % 2 ? clip.said[(slot - 1) / 2] : "";
  const cells = clip.heard.map(heard => {
    if (!heard || !(slot in heard)) return element("span", "", heard ? said : "");
    if (!heard[slot]) return element("span", "deleted", "∅");
    return element("span", said ? "substituted" : "inserted", heard[slot]);
  });
  return element("span", "unit", element("span", "", said), ...cells);
}

function player(clip) {
  if (!clip.audio) return [];
  const audio = Object.assign(document.createElement("audio"), { controls: true, preload: "none", src: clip.audio });
  audio.addEventListener("error", () => audio.replaceWith(element("small", "", "The audio cannot be read here.")));
  return [audio];
}

function drawn(clip) {
  const names = models.map((model, place) => `${model}: ${clip.heard[place] ? `${clip.errors[place]} wrong` : "missing"}`);
  const key = element("span", "unit key", ...["said", ...names].map(name => element("span", "", name)));
  const lines = element("div", "alignment lines", key);
  lines.dir = RIGHT_TO_LEFT.test(clip.said.join(" ")) ? "rtl" : "ltr";
  for (let slot = 0; slot <= 2 * clip.said.length; slot++) {
    if (slot % 2 || clip.heard.some(heard => heard && slot in heard)) lines.append(column(clip, slot));
  }
  const about = [clip.id, ...(sets.length > 1 ? [sets[clip.set]] : []), ...clip.groups.map(place => groups[place])];
  return element("div", "utterance", element("div", "", element("small", "", about.join(" · ")), lines), ...player(clip));
}

// Chinese and its like are aligned by characters, and must be found without the spaces between them.
const searchable = text => text.toLowerCase().replace(/\s+(?=\P{ASCII})|(?<=\P{ASCII})\s+/gu, "");

function textOf(clip) {
  const heard = clip.heard.filter(Boolean).map(wrong => {
    const slots = Array.from({ length: 2 * clip.said.length + 1 }, (_, slot) => wrong[slot] ?? clip.said[(slot - 1) / 2]);
    return slots.filter(Boolean).join(" ");
  });
  return [clip.id, clip.said.join(" "), ...heard].map(searchable).join("\n");
}

let chosen = [];

function showMore() {
  const shown = byId("clips").childElementCount;
  byId("clips").append(...chosen.slice(shown, shown + CLIPS_AT_A_TIME).map(drawn));
  byId("more").hidden = shown + CLIPS_AT_A_TIME >= chosen.length;
}

function choose() {
  const [set, group] = [Number(byId("set").value), Number(byId("group").value)];
  const wanted = searchable(byId("search").value.trim());
  const [, rank] = orders[byId("order").value];
  chosen = clips.filter(clip => (set < 0 || clip.set === set) && (group < 0 || clip.groups.includes(group)));
  if (wanted) chosen = chosen.filter(clip => (clip.text ??= textOf(clip)).includes(wanted));
  chosen.sort((one, other) => rank(other) - rank(one));
  byId("count").textContent = `${chosen.length.toLocaleString("en")} of ${clips.length.toLocaleString("en")} clips.`;
  byId("clips").replaceChildren();
  showMore();
}

fill(byId("order"), orders.map(([label]) => label), false);
fill(byId("set"), sets, true);
fill(byId("group"), groups, true);
for (const id of ["order", "set", "group", "search"]) byId(id).addEventListener("input", choose);
byId("more").addEventListener("click", showMore);
choose();
