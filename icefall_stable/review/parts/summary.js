// The top of the page: rates, the run, confusions and speakers.

const card = (title, ...children) => make("div", { className: "card" }, make("h2", {}, title), ...children);

function table(header, rows) {
  const line = (tag, cells) => make("tr", {}, cells.map((cell) => make(tag, {}, cell)));
  return make("div", { className: "scroll" }, make("table", {}, line("th", header), rows.map((row) => line("td", row))));
}

function doubts({ failures, trained_on: heard }, who) {
  const notice = (count, text) => count > 0 && make("p", { className: "notice" }, text);
  return [
    notice(failures, `${who} could not decode or score ${counted(failures, "utterance")}.`),
    notice(heard, `${who} was trained on ${heard} of these, so its score is too good.`),
  ];
}

function rateCard(split) {
  const [main, second] = split.measure === "CER" ? ["cer", "wer"] : ["wer", "cer"];
  const interval = (name) => split[`${name}_interval`].map((value) => value.toFixed(2)).join(" to ");
  const ways = Object.entries({ wrong: "with errors", suspect: "with a suspect label" }).map(([kind, words]) => {
    const count = content.rows.filter((row) => row.split === split.name && KINDS[kind].has(row)).length;
    const more = content.rows.length < content.utterances ? "At least " : "";
    return count > 0 && quiet(link(`${more}${counted(count, "utterance")} ${words}`, () => filterBy({ split: split.name, kind })));
  });
  return card(
    `${split.measure} on ${split.name}`,
    make("p", {}, make("span", { className: "figure" }, percent(split[main])),
      make("span", { className: "quiet" }, `\u2003 95% interval ${interval(main)}`)),
    quiet(`${second.toUpperCase()} ${percent(split[second])} (${interval(second)}) · ${counted(split.utterances, "utterance")}`),
    ways,
    doubts(split, "The model"),
  );
}

function verdict({ difference, interval, p_value: chance, significant = chance < 0.05 }) {
  const better = difference < 0;
  const words = significant ? `Significantly ${better ? "better" : "worse"}` : "No significant difference";
  return make("div", {},
    make("p", { className: significant ? (better ? "good" : "bad") : "" },
      make("span", { className: "figure" }, signed(difference)), " points", make("br", {}), words),
    quiet(`95% interval ${interval.map(signed).join(" to ")}, p = ${chance.toPrecision(2)}`));
}

function outcomeCard({ measure, candidates, change }) {
  const roles = { start: "Start", average: "Average", epoch: "Best epoch" };
  const rows = candidates.map((one) =>
    [[`${roles[one.kind]}, `, isolated(one.name), " ", one.is_chosen && badge("chosen", "good")], percent(one.rate)]);
  const title = change ? `Dev ${measure}, against the run's start` : `Dev ${measure}`;
  return card(title, change && verdict(change), table([], rows));
}

function changeCard(split) {
  const tally = (kind) => link(`${counted(split.change[kind], "utterance")} ${kind}`, () => filterBy({ split: split.name, kind }));
  return card(
    [`${split.measure} on ${split.name}, against `, isolated(nameOf(content.other))],
    verdict(split.change),
    quiet(`The other model has ${percent(split.other[split.measure.toLowerCase()])}.`),
    quiet(tally("better"), " · ", tally("worse")),
    doubts(split.other, "The other model"),
  );
}

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// A loss falls by orders of magnitude, so its axis is logarithmic. A rate's starts at zero.
function chart(title, curves, logarithmic) {
  const points = curves.flatMap((curve) => curve.points);
  if (!points.length) return null;
  logarithmic &&= points.every(([, value]) => value > 0);
  const [scale, unscale] = logarithmic ? [Math.log, Math.exp] : [Number, Number];
  const values = points.map(([, value]) => scale(value)), last = Math.max(1, ...points.map(([step]) => step));
  const low = logarithmic ? Math.min(...values) : Math.min(0, ...values), high = Math.max(...values);
  const tick = (high - low) / 3 || 1, unit = 10 ** Math.floor(Math.log10(tick));
  const span = 3 * (logarithmic ? tick : Math.ceil(tick / unit) * unit);
  const x = (step) => 38 + (275 * step) / last, y = (scaled) => 118 - (110 * (scaled - low)) / span;
  const svg = shape("svg", { viewBox: "0 0 320 136", role: "img", "aria-label": title });
  for (const level of [0, 1, 2, 3].map((number) => low + (span * number) / 3)) {
    svg.append(
      shape("line", { x1: x(0), x2: x(last), y1: y(level), y2: y(level) }),
      shape("text", { x: 33, y: y(level) + 3, "text-anchor": "end" }, Number(unscale(level).toPrecision(logarithmic ? 2 : 3))),
    );
  }
  svg.append(shape("text", { x: x(0), y: 133 }, "0"));
  svg.append(shape("text", { x: x(last), y: 133, "text-anchor": "end" }, `step ${last.toLocaleString("en")}`));
  const series = (number) => `series-${number % 4}`;
  curves.forEach((curve, number) => {
    const path = curve.points.map(([step, value]) => `${x(step)},${y(scale(value))}`).join(" ");
    const dots = curve.points.length > 40 ? [] : curve.points.map(([step, value]) =>
      shape("circle", { cx: x(step), cy: y(scale(value)), r: 2.2 }, shape("title", {}, `${value} at step ${step}`)));
    svg.append(shape("g", { class: series(number) }, shape("polyline", { points: path }), ...dots));
  });
  const legend = curves.map((curve, number) => make("span", { className: series(number) }, "● ", isolated(curve.name)));
  return card(title, svg, make("div", { className: "legend" }, legend));
}

function runCards() {
  const { run } = content.model, measure = content.splits[0].measure;
  if (!run) return [];
  const curves = (name) => [content.model, content.other].flatMap((model) =>
    (model?.run?.curves ?? []).filter((curve) => curve.chart === name)
      .map((curve) => ({ ...curve, name: model === content.model ? curve.name : `${curve.name} (other)` })));
  const incidents = run.incidents.map((one) => [`${one.kind}: ${one.action}`, one.count, one.last_step]);
  const blamed = run.blamed.flatMap(([id, count], place) => [place ? ", " : "", isolated(id), ` (${count})`]);
  return [
    chart("Loss", curves("loss"), true) ?? card("Curves", quiet("The run's folder has no TensorBoard files.")),
    chart(`Dev ${measure} in percent`, curves(measure.toLowerCase()), false),
    card(
      "Incidents",
      run.starts ? make("details", { className: "quiet" },
        make("summary", {}, `State: ${run.state}, after ${counted(run.starts, "start")}`), run.reasons.join("; ")) : null,
      incidents.length ? table(["What", "Times", "Last step"], incidents) : make("p", {}, "None are recorded."),
      blamed.length ? quiet("Most often blamed: ", blamed) : null,
    ),
  ];
}

function confusionCard() {
  const chips = content.confusions.map(([said, heard, count]) => {
    const words = said && heard ? [isolated(said), " → ", isolated(heard)] : [said ? "missed " : "added ", isolated(said || heard)];
    const onclick = () => filterBy({}, [said, heard]);
    return make("button", { onclick }, words, make("span", { className: "quiet" }, `\u2002×${count}`));
  });
  return card("Commonest confusions", chips.length ? make("div", { className: "chips scroll" }, chips) : quiet("None."));
}

function speakerCard(split) {
  if (!split.speakers.length) return null;
  const rows = split.speakers.slice(0, 500).map((one) => [
    link(isolated(one.name), () => filterBy({ split: split.name, speaker: one.name })),
    one.utterances,
    ...(content.other ? [percent(one.other)] : []),
    [percent(one.rate), make("meter", { max: split.speakers[0].rate || 1, value: one.rate })],
  ]);
  const title = `${rows.length < split.speakers.length ? `The ${rows.length} worst speakers` : "Speakers"} in ${split.name}`;
  return card(title, table(["Speaker", "Utterances", ...(content.other ? ["Other"] : []), split.measure], rows));
}

function showSummary() {
  const clips = content.rows.filter((row) => row.clip).length, listed = content.rows.length;
  document.title = byId("title").textContent = `Review of ${nameOf(content.model)}`;
  byId("about").textContent = `Written on ${content.written}. It lists ` +
    `${listed < content.utterances ? `the worst ${listed} of ` : ""}${counted(content.utterances, "utterance")}` +
    `${clips ? "" : " without audio"}, and uses no network.`;
  byId("recordings").hidden = !clips;
  byId("recordings").textContent =
    `This file holds the recordings of ${counted(clips, "utterance")}. Share it only with people who may hear them.`;
  const cards = content.splits.flatMap((split) => [rateCard(split), split.change && changeCard(split)]);
  if (content.model.run?.outcome) cards.push(outcomeCard(content.model.run.outcome));
  byId("rates").append(...cards.filter(Boolean));
  byId("run").append(...runCards().filter(Boolean));
  byId("patterns").append(confusionCard(), ...content.splits.map(speakerCard).filter(Boolean));
}
