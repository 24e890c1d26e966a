// Shows what `shunt why` prints for one session, from `/why`.

/** Lists `turns`, which are some of `total`. Each has its number, its time and what `say` gives. */
function turnList(turns, total, say) {
  const item = (turn) =>
    element("li", element("span.quiet", joined(`turn ${count(turn.number)}`, moment(turn.at))), element("span", say(turn)));
  return element("ol", turns.map(item), total > turns.length && element("li.quiet", `and ${count(total - turns.length)} more`));
}

/** Returns the panel with a session's costliest cache misses and its latest failed turns. */
function troublesPanel({ turns }) {
  const missed = turns.filter(({ miss }) => miss).sort((a, b) => b.miss.dollars - a.miss.dollars);
  const failed = turns.filter(({ error }) => error);
  const extra = ({ dollars: amount, tokens }) => (amount == null ? plural(tokens, "token") : `+${cents(amount)}`);
  const sayMiss = ({ miss }) => [element("b", extra(miss)), " ", miss.detail];
  const sayError = ({ error, request_id: id }) => (id ? `${error} (request ${id})` : error);
  return panel(
    "troubles",
    "Costliest misses",
    missed.length ? turnList(missed.slice(0, MISSES_SHOWN), missed.length, sayMiss) : element("ol", element("li.quiet", "None was recorded.")),
    failed.length > 0 && [element("h3", "Failed turns"), turnList(failed.slice(-FAILURES_SHOWN), failed.length, sayError)],
  );
}

/** Returns the content of an opened session. */
function explained(why) {
  const labels = {
    ...PARTS,
    rewrites: `${PARTS.rewrites}, ${plural(why.misses, "time")}`,
    keep_warm: PARTS.keep_warm + (why.keep_warm_spared ? `, which spared ${cents(why.keep_warm_spared)}` : ""),
  };
  const amounts = [why.paid > 0 && `${cents(why.paid)} paid`, why.subscription > 0 && `${cents(why.subscription)} of subscription use`];
  const heading = joined("Where the money went", ...amounts, why.limit_words);
  return [
    element(".panels", panel("parts", heading, partMeters(why.parts, labels)), troublesPanel(why)),
    element("ul.notes", why.notes.map((words) => element("li", words))),
  ];
}

/** The part of a row that shows while its session is open. */
class Explanation {
  node = element(".explanation", element("p.quiet", "Reading the ledger…"));
  #fetched;

  /** `get` fetches JSON from the gateway, and `id` is the session's. */
  constructor(get, id) {
    const load = () => get(`why?session=${encodeURIComponent(id)}`);
    this.#fetched = new Fetched(load, () => this.#show());
  }

  /** Brings it up to date with the session's entry in `/status`. */
  follow({ turns, refreshes, spend }) {
    this.#fetched.refresh(`${[turns, refreshes, spend]}`);
  }

  #show() {
    const { data, problem } = this.#fetched;
    refill(this.node, problem ? element("p.bad", `✕ ${problem}`) : explained(data));
  }
}
