// The report of `shunt replay --html`: a board for each router.

document.title = "shunt replay";
fill(byId("about"), "replay: what each router would have done with recorded sessions");
for (const router of JSON.parse(byId("report").textContent).routers) {
  const board = new Board(element("h2", "No turns were found"));
  document.querySelector("main").append(element("h2.router", router.model), board.node);
  board.show(router);
  if (router.sessions_left_out) {
    const older = plural(router.sessions_left_out, "older session");
    board.node.after(element("p.quiet", `In the totals, but not drawn: ${older}.`));
  }
}
