// A row for each session: those of `/status`, or those of one router in a replay.

const PINS = {
  capable: "Pin to the capable model",
  efficient: "Pin to the efficient model",
  auto: "Let the router choose",
};

const capableShare = (totals) => percent(totals.capable_turns / totals.tiered_turns);
const isSubscriptionOnly = (totals) => totals.subscription > 0 && !totals.paid;
const unpricedWords = ({ unpriced_turns: turns }) => turns > 0 && `and ${plural(turns, "unpriced turn")}`;

/** An estimated saving, which may be a loss. It is never shown without the capable share. */
function change(saving) {
  const points = Math.round(saving * 100);
  if (!points) return { words: "the same", against: "as all capable" };
  const words = `${count(Math.abs(points))}% ${points > 0 ? "less" : "more"}`;
  return { words, against: "than all capable", isLoss: points < 0 };
}

function sessionCost(session) {
  const { estimated_saving: saving, tiered_turns: tiered } = session;
  const isOnSubscription = isSubscriptionOnly(session);
  const { words, against, isLoss } = change(saving);
  return [
    element(
      "p",
      isOnSubscription ? element("span.quiet", "subscription") : element("span.amount", cents(session.paid)),
      element("span.quiet", session.subscription > 0 && !isOnSubscription && " and subscription"),
    ),
    session.unpriced_turns > 0 && element("p.quiet", unpricedWords(session)),
    saving !== null && element(isLoss ? "p.bad" : "p.quiet", `est. ${words} ${against}`),
    tiered > 0 && element("p.quiet", `${capableShare(session)} on capable`),
  ];
}

function sessionName(session) {
  const { id, project, name, title, turns, timeline, running = [] } = session;
  const lastAt = timeline.at(-1)?.at;
  const when = running.length ? element("span.running", `answering, ${age(running[0].since)}`) : lastAt && ago(lastAt);
  const code = withAttributes(element("code", name), { title: `In the log: session=${id}` });
  return [
    line("p", project && element("b", project), project && " ", code),
    title && line("p.title", title),
    line("p.quiet", turns > 0 && plural(turns, "turn"), turns > 0 && when && " · ", when),
  ];
}

function latestTurn({ latest, timeline, running = [] }) {
  const turn = latest ?? timeline.at(-1);
  if (!turn) return running.length ? line("p.model", shortName(running[0].target)) : line("p.quiet", "no turns yet");
  const [brief, sentence] = turn.reason;
  const why = hasFailed(turn) ? element("p.why.bad", `✕ ${brief}`) : element("p.why.quiet", brief);
  return [
    line("p.model", tierArrow(turn), shortName(answerer(turn))),
    withAttributes(why, { title: printable(sentence) }),
  ];
}

class Row {
  #who = element(".who");
  #latest = element(".latest");
  #cost = element(".cost");
  #remark = element("p.remark.quiet");
  #pins;

  /** Without `pin`, which is called with a session's id and a tier, there are no buttons. */
  constructor({ id, name }, pin) {
    this.timeline = new Timeline(`Turns of session ${printable(name)}`);
    this.#pins = pin && new Choice(`Tier of session ${printable(name)}`, (tier) => pin(id, tier));
    const track = element(".track", this.timeline.node, this.#remark);
    const pins = this.#pins && element(".pins", this.#pins.node);
    this.node = element("li.session", this.#who, this.#latest, track, this.#cost, pins);
  }

  show(session) {
    const judged = outcomeWords(session.judge_outcomes ?? {});
    const until = session.pin?.until && `Pinned until ${moment(session.pin.until)}`;
    refill(this.#who, sessionName(session));
    refill(this.#latest, latestTurn(session));
    refill(this.#cost, session.turns > 0 && sessionCost(session));
    refill(this.#remark, [until, judged && `Judge: ${judged}`].filter(Boolean).join(" · "));
    this.#pins?.show(session.canBePinned ? Object.keys(PINS) : [], session.pin?.tier ?? "auto", PINS);
    this.timeline.show(session.timeline, session.turns);
  }
}

class SessionList {
  #rows = new Map();
  #pin;
  #heading = element("h2");
  #list = element("ol.sessions.card");

  constructor({ pin, controls }) {
    const hint = "Point at a turn to see why it went where it did, or tab to a timeline and use ← and →.";
    this.#pin = pin;
    this.#list.classList.toggle("with-pins", Boolean(pin));
    const heading = element(".heading", this.#heading, controls, legend());
    this.node = element("section", heading, this.#list, element("p.hint", hint));
  }

  show(sessions, remark) {
    const turns = plural(sessions.reduce((sum, each) => sum + each.turns, 0), "turn");
    refill(this.#heading, plural(sessions.length, "session"), element("span.quiet", ` ${turns}`, remark));
    this.node.hidden = !sessions.length;
    const former = this.#rows;
    this.#rows = new Map(sessions.map((each) => [each.id, former.get(each.id) ?? new Row(each, this.#pin)]));
    for (const [id, row] of former) {
      if (this.#rows.has(id)) continue;
      row.timeline.dismiss();
      row.node.remove();
    }
    // Rows stay where they are while someone reads or steers one, or a click could pin the wrong one.
    const isInUse = Timeline.inspected || this.#list.matches(":hover, :has(:focus-visible)");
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
