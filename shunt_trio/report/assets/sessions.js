// Shows a row for each session: those of `/status`, or those of one router in a replay.

const BARE_TIERS = { capable: "capable", efficient: "efficient" };

const capableShare = (totals) => percent(totals.capable_turns / totals.tiered_turns);
const isSubscriptionOnly = (totals) => totals.subscription > 0 && !totals.paid;
const unpricedWords = ({ unpriced_turns: turns }) => turns > 0 && `and ${plural(turns, "unpriced turn")}`;

/** Puts an estimated saving against the `capable` model into words. It may be a loss. */
function change(saving, capable) {
  const points = Math.round(saving * 100);
  if (!points) return { words: "the same", against: `as ${capable} alone` };
  const words = `${count(Math.abs(points))}% ${points > 0 ? "less" : "more"}`;
  return { words, against: `than ${capable} alone`, isLoss: points < 0 };
}

/** Returns what a session cost. A saving is never shown without the capable model's share. */
function sessionCost(session) {
  const { estimated_saving: saving, tiered_turns: tiered } = session;
  const { capable } = tierNames([session]);
  const isOnSubscription = isSubscriptionOnly(session);
  const { words, against, isLoss } = change(saving, capable);
  return [
    element(
      "p",
      isOnSubscription ? element("span.quiet", "subscription") : element("span.amount", cents(session.paid)),
      element("span.quiet", session.subscription > 0 && !isOnSubscription && " and subscription"),
    ),
    session.unpriced_turns > 0 && element("p.quiet", unpricedWords(session)),
    saving !== null && element(isLoss ? "p.bad" : "p.quiet", `est. ${words} ${against}`),
    tiered > 0 && element("p.quiet", `${capableShare(session)} on ${capable}`),
  ];
}

/** Returns the lines under a session's name: its title, its turns, and when the last one was. */
function sessionFacts({ title, turns, timeline, running = [] }) {
  const lastAt = timeline.at(-1)?.at;
  const when = running.length ? element("span.running", `answering, ${age(running[0].since)}`) : lastAt && ago(lastAt);
  return [
    title && line("p.title", title),
    element("p.quiet", turns > 0 && plural(turns, "turn"), turns > 0 && when && " · ", when),
  ];
}

/** Says what the next turn will do if a pin was set or lifted since `turn`, whose reason is then stale. */
function nextTurnWords(session, turn) {
  const wasPinned = turn.source === "pinned";
  if (!session.pin) return wasPinned && "next turn: auto";
  const isFollowed = wasPinned && turn.tier === session.pin.tier;
  return !isFollowed && `next turn: pinned to ${tierNames([session])[session.pin.tier]}`;
}

/** Returns the model of a session's latest turn, and why the turn went there. */
function latestTurn(session) {
  const { latest, timeline, running = [] } = session;
  const turn = latest ?? timeline.at(-1);
  if (!turn) return running.length ? line("p.model", modelName(running[0].target)) : line("p.quiet", "no turns yet");
  const [brief, sentence] = turn.reason;
  const why = hasFailed(turn) ? element("p.why.bad", `✕ ${brief}`) : element("p.why.quiet", brief);
  const next = !hasFailed(turn) && nextTurnWords(session, turn);
  return [
    line("p.model", tierArrow(turn), modelName(answerer(turn))),
    next ? element("p.why.quiet", next) : withAttributes(why, { title: printable(sentence) }),
  ];
}

/** Returns the remark under a session's timeline. */
function timelineRemark({ pin, turns, timeline, judge_outcomes: outcomes = {} }) {
  const judged = outcomeWords(outcomes);
  return joined(
    timeline.length < turns && `Only ${count(timeline.length)} of ${plural(turns, "turn")} drawn`,
    pin?.until && `Pinned until ${moment(pin.until)}`,
    judged && `Judge: ${judged}`,
  );
}

/** One session. On the live page it can be pinned, and it opens into what `shunt why` shows. */
class Row {
  #session;
  #name;
  #facts = element("");
  #latest = element(".latest");
  #cost = element(".cost");
  #remark = element("p.remark.quiet");
  #pins;
  #explanation = null; // while the row is open

  /** `pin` is called with the session's id and a tier. `explain` makes an `Explanation` from the id. */
  constructor({ id, name }, { pin, explain }) {
    this.timeline = new Timeline(`Turns of session ${printable(name)}`);
    this.#pins = pin && new Choice(`Model of session ${printable(name)}`, (tier) => pin(id, tier));
    this.#name = element(explain ? "button.opener" : "span");
    if (explain) Object.assign(this.#name, { ariaExpanded: false, onclick: () => this.#toggle(explain) });
    const who = element(".who", element("p", this.#name), this.#facts);
    const track = element(".track", this.timeline.node, this.#remark);
    const pins = this.#pins && element(".pins", this.#pins.node);
    this.node = element("li.session", who, this.#latest, track, this.#cost, pins);
  }

  show(session) {
    const { project, name } = session;
    const tiers = tierNames([session]);
    this.#session = session;
    this.#name.disabled = !session.turns;
    refill(this.#name, project && [element("b", project), " "], element("code", name));
    refill(this.#facts, sessionFacts(session));
    refill(this.#latest, latestTurn(session));
    refill(this.#cost, session.turns > 0 && sessionCost(session));
    refill(this.#remark, timelineRemark(session));
    const labels = Object.entries({ ...tierNames([session], BARE_TIERS), auto: "auto" });
    const meanings = { capable: `Pin to ${tiers.capable}`, efficient: `Pin to ${tiers.efficient}`, auto: "Let the router choose" };
    this.#pins?.show(session.canBePinned ? labels : [], session.pin?.tier ?? "auto", meanings);
    this.timeline.show(session.timeline, session.turns, tiers);
    this.#explanation?.follow(session);
  }

  #toggle(explain) {
    this.#explanation?.node.remove();
    this.#explanation = this.#explanation ? null : explain(this.#session.id);
    this.#name.ariaExpanded = Boolean(this.#explanation);
    if (!this.#explanation) return;
    this.node.append(this.#explanation.node);
    this.#explanation.follow(this.#session);
  }
}

/** The list of sessions, with its heading and its legend. */
class SessionList {
  #rows = new Map(); // by id, in the order that they ought to have
  #newcomers = new Set(); // rows that were added at the end, as the list was in use
  #actions;
  #heading = element("h2");
  #legend = element("ul.legend");
  #list = element("ol.sessions.card");
  #cue = element("button.newcomers");

  /** Without `pin` and `explain`, which are for each `Row`, the rows have no buttons. */
  constructor({ controls, ...actions }) {
    const hint = "Point at a turn to see why it went where it did, or tab to a timeline and use ← and →.";
    this.#actions = actions;
    this.#list.classList.toggle("with-pins", Boolean(actions.pin));
    this.#cue.onclick = () => {
      this.#putInOrder();
      this.#list.firstChild.scrollIntoView({ block: "center" });
    };
    const heading = element(".heading", this.#heading, controls, this.#legend);
    const cue = withAttributes(element("", this.#cue), { role: "status" });
    this.node = element("section", heading, cue, this.#list, element("p.hint", hint));
  }

  /** Shows these sessions, in this order. `remark` goes in the heading. */
  show(sessions, remark) {
    const turns = plural(sessions.reduce((sum, each) => sum + each.turns, 0), "turn");
    refill(this.#heading, plural(sessions.length, "session"), element("span.quiet", ` ${turns}`, remark));
    refill(this.#legend, legendItems(tierNames(sessions, BARE_TIERS)));
    this.node.hidden = !sessions.length;
    const former = this.#rows;
    this.#rows = new Map(sessions.map((each) => [each.id, former.get(each.id) ?? new Row(each, this.#actions)]));
    for (const [id, row] of former) {
      if (this.#rows.has(id)) continue;
      row.timeline.dismiss();
      row.node.remove();
      this.#newcomers.delete(row);
    }
    for (const session of sessions) this.#rows.get(session.id).show(session);
    // Rows stay where they are while someone reads or steers one, or a click could pin the wrong one.
    const isInUse = Timeline.inspected || this.#list.matches(":hover, :has(:focus-visible)");
    if (isInUse) this.#addAtTheEnd();
    else this.#putInOrder();
  }

  #putInOrder() {
    let next = this.#list.firstChild;
    for (const { node } of this.#rows.values()) {
      if (node === next) next = next.nextSibling;
      else this.#list.insertBefore(node, next);
    }
    this.#newcomers.clear();
    this.#cue.hidden = true;
  }

  /** Adds new rows where they move no other. That may be off screen, so a button tells of them. */
  #addAtTheEnd() {
    for (const row of this.#rows.values()) {
      if (row.node.parentNode) continue;
      this.#list.append(row.node);
      this.#newcomers.add(row);
    }
    refill(this.#cue, `Show ${plural(this.#newcomers.size, "new session")}`);
    this.#cue.hidden = !this.#newcomers.size;
  }
}
