// Shows the totals as panels. A panel that has nothing to say is left out.

const MODELS_SHOWN = 4;
const WINDOWS = { "5h": "5 hours", "7d": "7 days" };

/** Shows what was paid in the period that the history has, so that the two always agree. */
function paidPanel(report, use) {
  const total = use?.total;
  if (!total || isSubscriptionOnly(total.turns ? total : report)) return null;
  const net = total.refresh_spared - total.refresh_cost;
  return panel(
    "paid",
    `Paid ${PERIODS[use.period].phrase}`,
    element("p.figure", cents(total.paid)),
    element("p.quiet", unpricedWords(total)),
    element("p.quiet", total.subscription > 0 && "Subscription use is not in this."),
    element("p.quiet", total.refresh_cost > 0 && `Keep-warm ${net > 0 ? "saved" : "cost"} ${cents(Math.abs(net))} net.`),
  );
}

/** Shows how much of each budget, and of each window of a subscription, is used. */
function limitsPanel({ allowances: open, reset_allowances: reset, sessions }) {
  const allowances = [...reset, ...open];
  const logins = new Set(allowances.map(({ upstream }) => upstream).filter(Boolean));
  const { capable } = tierNames(sessions);
  const limit = ({ name, used, resets_at: resetsAt, has_room: hasRoom, upstream, dollars: budget, models }) => {
    const where = logins.size > 1 && upstream && `at ${upstream}`;
    const amount = !upstream && `${cents(used * budget)} of ${cents(budget)}`;
    const pace = upstream && !models.length && secondsSince(resetsAt) < 0 && `${hasRoom ? "room" : "no room"} for ${capable}`;
    const when = `${secondsSince(resetsAt) > 0 ? "was reset" : "resets"} ${moment(resetsAt)}`;
    const label = upstream ? models.map(modelName).join(", ") || (WINDOWS[name] ?? name) : `${name} budget`;
    return [
      meter(label, used, used >= NEARLY_USED ? "nearly-used" : "plain", percent(used)),
      element("p.quiet", joined(where, amount, pace, when)),
    ];
  };
  return allowances.length > 0 && panel("limits", "Limits used", element(".meters", allowances.flatMap(limit)));
}

/** Shows the state of each key and login in a pool. */
function accountsPanel({ accounts }) {
  const gauge = ({ name, used }) => meter(name, used, used >= NEARLY_USED ? "nearly-used" : "plain", percent(used));
  const entry = ({ upstream, account, is_login: isLogin, state, detail, limits: [fullest] }) =>
    element(
      "li",
      element("p", element("b", account), ` ${isLogin ? "login" : "key"} of ${upstream}`),
      element(state === "troubled" ? "p.bad" : "p.quiet", detail),
      fullest && element(".meters", gauge(fullest)),
    );
  return accounts.length > 0 && panel("accounts", "Accounts", element("ul", accounts.map(entry)));
}

/** Shows what routing is estimated to have saved, beside the capable model's share of the turns. */
function routingPanel(report) {
  const { estimated_saving: saving, tiered_turns: tiered, days_counted: days } = report;
  const { capable } = tierNames(report.sessions);
  if (!tiered) return null;
  if (saving === null) {
    const share = element("p.figure", capableShare(report));
    return panel("routing", `Routing in ${days} days`, share, element("p.quiet", `of routed turns on ${capable}`));
  }
  const { words, against, isLoss } = change(saving, capable);
  return panel(
    "routing",
    `Routing in ${days} days, as an estimate`,
    element(isLoss ? "p.figure.bad" : "p.figure", words),
    element("p.quiet", `${against}, with ${capableShare(report)} of routed turns on ${capable}`),
  );
}

/** Shows each model's share of the turns that the timelines have. */
function modelsPanel({ sessions }) {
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
    meter(modelName(name), turns / answered, tier ?? "untiered", percent(turns / answered)),
  );
  return answered > 0 && panel("models", "Who answered the turns below", element(".meters", meters));
}

/** Returns the remarks below the panels. */
function notes(report) {
  const note = (name, ...words) => element("li", element("b", `${name} `), words);
  const { bookmark_hits: hits, bookmark_misses: misses, unpriced_models: unpriced } = report;
  const judged = outcomeWords(report.judge_outcomes);
  const sessionless = report.turns > 0 && !report.sessions.some(({ turns }) => turns);
  return [
    sessionless && note("No sessions", "These turns came without a session id, so they have no timeline."),
    judged && note("Judge", judged),
    hits + misses > 0 && note("Cache bookmarks", `${count(hits)} hit, ${count(misses)} missed`),
    unpriced.length > 0 &&
      note(
        "No price",
        `for ${unpriced.join(", ")}. Set `,
        element("code", "input_price"),
        " and ",
        element("code", "output_price"),
        " under ",
        element("code", `[catalog.${JSON.stringify(unpriced[0])}]`),
        " in the config, and past turns are priced too.",
      ),
  ];
}

/** Returns the panels for a report of `/status`. `use` is what the history shows, once it has come. */
function summary(report, use) {
  const panels = [paidPanel, limitsPanel, routingPanel, modelsPanel, accountsPanel].map((each) => each(report, use));
  const remarks = notes(report);
  return [
    panels.some(Boolean) && element(".panels", panels),
    remarks.some(Boolean) && element("ul.notes", remarks),
  ];
}
