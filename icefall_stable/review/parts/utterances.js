// The list of utterances: filters, the player, the editor and the keys.

const AT_ONCE = 50;
const hasPair = (test) => (row) => row.pairs.some(([said, heard]) => test(said, heard));
const change = (row) => row.errors - row.other.errors;
const KINDS = {
  "": { name: "All utterances", has: () => true },
  wrong: { name: "Any error", has: (row) => row.errors > 0 },
  substitution: { name: "Substitutions", has: hasPair((said, heard) => said && heard) },
  deletion: { name: "Deletions", has: hasPair((said, heard) => !heard) },
  insertion: { name: "Insertions", has: hasPair((said) => !said) },
  suspect: { name: "Suspect labels", has: (row) => row.suspect },
  failed: { name: "Not decoded", has: (row) => row.failure },
  edited: { name: "Edited", has: (row) => row.edit },
  ...(content.other && {
    better: { name: "Better than the other", has: (row) => change(row) < 0 },
    worse: { name: "Worse than the other", has: (row) => change(row) > 0 },
  }),
};
const ORDERS = {
  "": { name: "Most errors first", by: (row) => row.errors },
  rate: { name: "Highest rate first", by: (row) => row.errors / Math.max(row.count, 1) },
  misfit: { name: "Highest misfit first", by: (row) => Math.min(Number(row.misfit ?? -1), 1e9) },
  ...(content.other && { change: { name: "Largest change first", by: (row) => Math.abs(change(row)) } }),
};
const FILTERS = ["word", "split", "speaker", "kind"];
const UNSPACED = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}\p{sc=Tibetan}]/u;
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{1e800}-\u{1efff}]/u;
const MISFIT = "How badly the label fits the audio: its loss over the root of its number of tokens";

const player = document.body.appendChild(make("audio", { id: "player" }));
const splitOf = Object.fromEntries(content.splits.map((split) => [split.name, split]));
let shown = [], current = null, loaded = null, confusion = null;

const textOf = (pieces) => pieces.map(([text]) => text).join("");
const folded = (text) => text.normalize("NFC").toLowerCase();
const spaced = (text) => ` ${folded(text).split(/[^\p{L}\p{M}\p{N}']+/u).filter(Boolean).join(" ")} `;

// Whole words in the texts, unless the script has no spaces. A part of an id needs more than letters.
function searchFor(query) {
  if (!query) return () => true;
  const form = UNSPACED.test(query) || !spaced(query).trim() ? folded : spaced, isId = /[\d_/.-]/.test(query);
  return (row) => (isId ? folded(row.id).includes(folded(query)) : folded(row.id) === folded(query)) ||
    [textOf(row.reference), textOf(row.hypothesis)].some((text) => form(text).includes(form(query)));
}

function applyFilters() {
  const [word, split, speaker, kind] = FILTERS.map((name) => byId(name).value);
  const matches = searchFor(word.trim()), { by } = ORDERS[byId("order").value];
  const isConfused = confusion ? hasPair((said, heard) => said === confusion[0] && heard === confusion[1]) : () => true;
  shown = content.rows
    .filter((row) => (!split || row.split === split) && (!speaker || row.speaker === speaker))
    .filter((row) => KINDS[kind].has(row) && isConfused(row) && matches(row))
    .sort((first, second) => by(second) - by(first));
  const pair = confusion ? [" with ", isolated(confusion[0] || "nothing"), " → ", isolated(confusion[1] || "nothing")] : [];
  byId("shown").replaceChildren(`${shown.length} of ${counted(content.rows.length, "utterance")}`, ...pair);
  byId("clear").hidden = !(word || split || speaker || kind || confusion);
  player.pause();
  byId("rows").replaceChildren();
  showMore();
  select(shown[0], false);
}

function filterBy(values, pair = null) {
  for (const name of FILTERS) byId(name).value = values[name] ?? "";
  confusion = pair;
  applyFilters();
  byId("toolbar").parentElement.scrollIntoView();
  current?.element.focus({ preventScroll: true });
}

function showMore() {
  const list = byId("rows");
  for (const row of shown.slice(list.children.length, list.children.length + AT_ONCE)) {
    row.element = list.appendChild(make("li", { className: "row", tabIndex: -1, onpointerdown: () => select(row, false) }));
    row.element.addEventListener("focusin", () => select(row, false));
    draw(row);
  }
  byId("more").hidden = list.children.length >= shown.length;
}

function select(row, focus = true) {
  current?.element.classList.remove("current");
  current = row;
  row?.element.classList.add("current");
  if (focus) row.element.focus({ preventScroll: true });
  if (focus) row.element.scrollIntoView({ block: "nearest" });
}

function move(step) {
  const place = shown.indexOf(current) + step;
  if (place >= byId("rows").children.length) showMore();
  if (shown[place]) select(shown[place]);
}

// All lines of a row run the way of most of its letters. A first word in another script would mislead dir="auto".
function textProperties(row, className = "") {
  const { language } = splitOf[row.split], letters = (row.label || textOf(row.hypothesis)).match(/\p{L}/gu) ?? [];
  const dir = 2 * letters.filter((letter) => RIGHT_TO_LEFT.test(letter)).length > letters.length ? "rtl" : "ltr";
  return { className: `text ${className}`, dir, lang: language === "none" ? "" : language };
}

const line = (name, element) => make("div", { className: "line" }, make("span", { className: "quiet" }, name), element);

function heading(row) {
  const unit = splitOf[row.split].measure === "CER" ? "character" : "word";
  const misfit = row.misfit === undefined ? null : `misfit ${Number(row.misfit).toFixed(2).replace("Infinity", "∞")}`;
  const act = (action) => () => action(row);
  return make("div", { className: "head quiet" },
    isolated(row.id, "id"),
    content.splits.length > 1 && isolated(row.split),
    row.speaker && isolated(row.speaker),
    make("span", {}, `${counted(row.errors, "error")} in ${counted(row.count, unit)}`),
    make("span", { title: row.not_judged ?? MISFIT }, row.suspect ? badge(`suspect label, ${misfit}`) : misfit ?? "label not judged"),
    row.other && change(row) !== 0 &&
      badge(`${Math.abs(change(row))} ${change(row) < 0 ? "fewer" : "more"} than the other`, change(row) < 0 ? "good" : "bad"),
    row.edit?.unusable && badge("unusable", "bad"),
    row === loaded && seekBar,
    make("span", { className: "actions" },
      link("Edit", act(edit)), !row.edit && link("Confirm", act(confirmLabel)),
      !row.edit?.unusable && link("Unusable", act(toggleUnusable)), row.edit && link("Undo", act(undo))),
  );
}

function draw(row) {
  const marked = (pieces) => make("div", textProperties(row),
    pieces.map(([text, kind]) => (kind ? make("mark", { className: kind, title: kind }, text) : text)));
  const title = row.clip ? "Play" : `No audio: ${row.no_clip ?? "--max-clips gives more utterances theirs"}`;
  const hadFocus = row.element.contains(document.activeElement);
  row.element.classList.toggle("unusable", Boolean(row.edit?.unusable));
  row.element.replaceChildren(
    make("button", { className: "play", title, ariaLabel: title, disabled: !row.clip, onclick: () => play(row) }),
    make("div", {},
      heading(row),
      row.failure && !row.reference.length && row.label && line("Label", make("div", textProperties(row), row.label)),
      line("Reference", marked(row.reference)),
      line("Hypothesis", marked(row.hypothesis)),
      row.other && line("Other", marked(row.other.hypothesis)),
      row.edit?.text !== undefined && line(row.edit.text === row.label ? "Confirmed" : "Corrected",
        make("div", textProperties(row, "corrected"), row.edit.text)),
      row.failure && make("p", { className: "notice" }, `Not decoded: ${row.failure}`),
    ),
  );
  if (hadFocus) row.element.focus({ preventScroll: true });
}

const seekBar = make("input", { type: "range", className: "seek", max: 1, step: "any", value: 0, ariaLabel: "Position" });
seekBar.oninput = () => (player.currentTime = seekBar.value * (player.duration || 0));
player.ontimeupdate = () => (seekBar.value = player.currentTime / player.duration || 0);
player.onplay = player.onpause = () => loaded.element.classList.toggle("playing", !player.paused);

function play(row) {
  if (!row.clip) return;
  if (row !== loaded) {
    loaded?.element.classList.remove("playing");
    loaded = row;
    player.src = `data:audio/mpeg;base64,${row.clip}`;
    row.element.querySelector(".actions").before(seekBar);
  }
  if (!player.paused) player.pause();
  else player.play().catch((error) => error.name === "AbortError" || alert(`This clip cannot be played: ${error.message}`));
}

// What is typed is kept at once, so that neither a click elsewhere nor a reload loses it. Escape takes it back.
function edit(row, start = row.edit?.text ?? row.label) {
  draw(row);
  const before = row.edit ?? {};
  const editor = make("textarea", { ...textProperties(row), value: start, rows: 2, spellcheck: false, ariaLabel: "Label" });
  editor.oninput = () => {
    const text = editor.value.trim().replace(/\s+/g, " ");
    setEdit(row, text === (before.text ?? row.label) ? before : text === row.label ? {} : { text });
  };
  editor.onkeydown = (event) => {
    if (event.isComposing || event.keyCode === 229) return; // Enter and Escape then belong to the input method
    if (event.key === "Enter" && event.shiftKey) play(row);
    else if (event.key === "Enter") editor.oninput(), draw(row);
    else if (event.key === "Escape") setEdit(row, before), draw(row);
    else return;
    event.preventDefault();
    event.stopPropagation();
  };
  row.element.querySelector(".corrected")?.parentElement.remove();
  const hint = quiet("Enter saves, Escape cancels, and Shift+Enter plays.");
  row.element.lastChild.append(line("Label", editor), line("", hint));
  editor.focus({ preventScroll: true });
  row.element.scrollIntoView({ block: "nearest" });
  editor.setSelectionRange(start.length, start.length);
}

// A label that a person has confirmed is no longer suspect to `prepare`.
function confirmLabel(row) {
  setEdit(row, { text: row.edit?.text ?? row.label });
  draw(row);
}

function toggleUnusable(row) {
  setEdit(row, { ...row.edit, unusable: !row.edit?.unusable });
  draw(row);
}

function undo(row) {
  setEdit(row, row.edit?.unusable ? { text: row.edit.text } : {});
  draw(row);
}

const KEYS = {
  j: () => move(1),
  k: () => move(-1),
  " ": play,
  e: edit,
  h: (row) => edit(row, textOf(row.hypothesis)),
  r: confirmLabel,
  x: toggleUnusable,
  u: undo,
};
const ROW_KEYS = { ArrowDown: KEYS.j, ArrowUp: KEYS.k, Enter: edit }; // elsewhere these scroll or press a button
const PAGE_KEYS = { "/": () => byId("word").focus(), d: downloadEdits };

document.onkeydown = (event) => {
  const { target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (target.id === "word" && event.key === "Enter" && current) return select(current);
  if (target.id === "word" && event.key === "Escape" && !target.value && current) return select(current);
  if (target.matches("textarea, #word") || (target.matches("button") && event.key === " ")) return;
  // With an Arabic or Russian layout, the letters are found by their places on the keyboard.
  const key = /^[^\x00-\x7f]+$/.test(event.key) ? event.code.replace("Key", "") : event.key;
  const letter = key.toLowerCase(); // Caps Lock is on while labels in capitals are typed
  const action = KEYS[letter] ?? (target.matches(".row") && ROW_KEYS[key]);
  if (PAGE_KEYS[letter]) PAGE_KEYS[letter]();
  else if (action && current) select(current), action(current);
  else return;
  event.preventDefault();
};

function fillChoices(id, choices) {
  byId(id).append(...choices.map(([value, name]) => make("option", { value }, name)));
  byId(id).hidden = choices.length < 3;
  byId(id).onchange = applyFilters;
}

const distinct = (field) => [...new Set(content.rows.map((row) => row[field]))].filter(Boolean).sort().map((one) => [one, one]);
const named = (choices) => Object.entries(choices).map(([value, { name }]) => [value, name]);
fillChoices("split", [["", "All splits"], ...distinct("split")]);
fillChoices("speaker", [["", "All speakers"], ...distinct("speaker")]);
fillChoices("kind", named(KINDS));
fillChoices("order", named(ORDERS));
byId("word").oninput = applyFilters;
byId("clear").onclick = () => filterBy({});
byId("more").onclick = showMore;
byId("download").onclick = downloadEdits;
window.onstorage = () => {
  loadEdits();
  shown.slice(0, byId("rows").children.length).forEach(draw);
};
showSummary();
loadEdits();
applyFilters();
