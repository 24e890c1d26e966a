// Totals, and a row for each session: all of `/status`, or one router of a replay.

const MODELS_SHOWN = 4;

/** Where a sum is unknown, the figures are those of the turns that have prices. */
function money(totals) {
  const isPartial = totals.spend == null || totals.baseline == null;
  const spend = (isPartial ? totals.priced_spend : totals.spend) ?? 0;
  const baseline = (isPartial ? totals.priced_baseline : totals.baseline) ?? 0;
  return { isPartial, spend, baseline, share: baseline ? 1 - spend / baseline : null };
}

function meter(label, share, kind, figure) {
  const bar = element(`.bar.${kind}`);
  bar.style.width = `${(share || 0) * 100}%`;
  return element(".meter", element("span.name", label), element("", bar), element("span", figure));
}

function savingPanel(totals) {
  const { isPartial, spend, baseline, share } = money(totals);
  const amount = spend > baseline ? `${cents(spend - baseline)} more` : `${cents(baseline - spend)} less`;
  const comparison = `${amount} than the capable model alone`;
  const priced = share === null ? "No turn has a price" : `On priced turns ${percent(share)}: ${comparison}`;
  return element(
    ".panel.saving",
    element("h3", "Saved"),
    isPartial
      ? element("p.figure.quiet", "unknown")
      : element(share < 0 ? "p.figure.bad" : "p.figure", percent(share ?? 0)),
    element("p.quiet", isPartial ? priced : comparison),
  );
}

function spendPanel(totals) {
  const { isPartial, spend, baseline } = money(totals);
  const most = Math.max(spend, baseline);
  const figure = (amount) => (isPartial && !most ? "unknown" : cents(amount));
  return element(
    ".panel",
    element("h3", isPartial ? "Cost of the priced turns" : "Cost"),
    element(
      ".meters",
      meter("Spent", spend / most, "spent", figure(spend)),
      meter("Baseline", baseline / most, "baseline", figure(baseline)),
    ),
  );
}

function modelsPanel(sessions) {
  const models = new Map();
  let answered = 0;
  for (const { timeline } of sessions) {
    for (const turn of timeline) {
      if (turn.status >= 300) continue;
      const name = answerer(turn);
      const model = models.get(name) ?? models.set(name, { name, turns: 0 }).get(name);
      model.tier ??= turn.tier;
      model.turns += 1;
      answered += 1;
    }
  }
  const ranked = [...models.values()].sort((a, b) => b.turns - a.turns);
  if (ranked.length > MODELS_SHOWN) {
    const rest = ranked.splice(MODELS_SHOWN - 1);
    ranked.push({ name: `${rest.length} others`, turns: rest.reduce((sum, m) => sum + m.turns, 0) });
  }
  const meters = ranked.map(({ name, tier, turns }) =>
    meter(shortName(name), turns / answered, tier ?? "untiered", percent(turns / answered)),
  );
  return element(".panel", element("h3", "Who answered the turns below"), element(".meters", meters));
}

function notes(report) {
  const note = (name, ...words) => element("li", element("b", `${name} `), words);
  const { bookmark_hits: hits = 0, bookmark_misses: misses = 0 } = report;
  const judged = outcomeWords(report.judge_outcomes);
  const unpriced = report.unpriced_models?.join(", ") || "a model in use";
  const cooling = (report.cooling_keys ?? []).map((k) => `${k.upstream}/${k.account} for ${k.seconds} s`);
  return [
    judged && note("Judge", judged),
    hits + misses > 0 && note("Cache bookmarks", `${count(hits)} hit, ${count(misses)} missed`),
    cooling.length > 0 && note("Cooling keys", cooling.join(", ")),
    money(report).isPartial &&
      note(
        "No price",
        `for ${unpriced}. Set `,
        element("code", "input_price"),
        " and ",
        element("code", "output_price"),
        " under ",
        element("code", `[catalog.${JSON.stringify(report.unpriced_models?.[0] ?? "ID")}]`),
        " in the config, and later turns will be priced.",
      ),
  ];
}

function sessionCost(session) {
  const { isPartial, spend, baseline, share } = money(session);
  let remark = share ? `saved ${percent(share)} of ${cents(baseline)}` : "same as baseline";
  if (isPartial) remark = session.spend == null ? `${cents(spend)} is priced` : "saving unknown";
  if (isPartial && session.spend == null && !spend) remark = "no prices";
  const isDearer = !isPartial && share < 0;
  return [element("p.amount", dollars(session.spend)), element(isDearer ? "p.bad" : "p.quiet", remark)];
}

class Row {
  #revision;
  #lastAt;
  #age = element("span.quiet");
  #who = element(".who");
  #latest = element(".latest");
  #cost = element(".cost");
  #judge = element("p.judge.quiet");

  constructor(id) {
    this.timeline = new Timeline(`Turns of session ${printable(id)}`);
    const track = element(".track", this.timeline.node, this.#judge);
    this.node = element("li.session", this.#who, this.#latest, track, this.#cost);
  }

  show(session) {
    const revision = `${session.turns} ${session.timeline.at(-1)?.n}`;
    if (revision !== this.#revision) this.#redraw(session);
    this.#revision = revision;
    refill(this.#age, this.#lastAt && ` ${ago(this.#lastAt)}`);
  }

  #redraw(session) {
    const latest = session.latest ?? session.timeline.at(-1);
    const judged = outcomeWords(session.judge_outcomes);
    this.#lastAt = session.timeline.at(-1)?.at;
    fill(
      this.#who,
      element("p", element("code", session.id), this.#age),
      element("p.quiet", `${plural(session.turns, "turn")} · ${shortName(session.model)}`),
    );
    if (latest) {
      fill(
        this.#latest,
        element("p.model", tierArrow(latest), shortName(answerer(latest))),
        failure(latest) ? element("p.bad", `✕ ${failure(latest)}`) : element("p.quiet", reason(latest).brief),
      );
      this.#latest.title = printable(`${answerer(latest)}: ${reason(latest).sentence}`);
    }
    fill(this.#cost, sessionCost(session));
    fill(this.#judge, judged && `Judge: ${judged}`);
    this.timeline.show(session.timeline, session.turns);
  }
}

class Board {
  #rows = new Map();
  #turns;
  #summary = element(".summary");
  #notes = element("ul.notes");
  #heading = element("h2");
  #list = element("ol.sessions.card");
  #content;

  /** `whenEmpty` shows until there is a turn. */
  constructor(whenEmpty) {
    const hint = "Point at a turn to see why it went where it did, or tab to a timeline and use ← and →.";
    this.#content = element(
      "",
      element(".card", this.#summary, this.#notes),
      element(".heading", this.#heading, legend()),
      this.#list,
      element("p.hint.quiet", hint),
    );
    this.empty = element(".empty.card", whenEmpty);
    this.node = element("section", this.empty, this.#content);
  }

  show(report) {
    const { sessions, turns } = report;
    this.empty.hidden = turns > 0;
    this.#content.hidden = !turns;
    refill(this.#notes, notes(report));
    if (turns !== this.#turns) {
      fill(this.#summary, savingPanel(report), spendPanel(report), modelsPanel(sessions));
      fill(this.#heading, plural(sessions.length, "session"), element("span.quiet", ` ${plural(turns, "turn")}`));
    }
    this.#turns = turns;
    this.#showRows(sessions);
  }

  #showRows(sessions) {
    const former = this.#rows;
    // Rows stay where they are while someone reads or steers one.
    const isInUse = Timeline.inspected || this.#list.querySelector(":focus-visible");
    this.#rows = new Map(sessions.map(({ id }) => [id, former.get(id) ?? new Row(id)]));
    for (const [id, row] of former) {
      if (this.#rows.has(id)) continue;
      row.timeline.dismiss();
      row.node.remove();
    }
    let next = this.#list.firstChild;
    for (const session of sessions) {
      const row = this.#rows.get(session.id);
      row.show(session);
      if (row.node === next) next = next.nextSibling;
      else if (!isInUse) this.#list.insertBefore(row.node, next);
      else if (!row.node.isConnected) this.#list.append(row.node);
    }
  }
}
