// Keeps a report from the ledger's file up to date, without keeping the gateway busy.

const REST_FACTOR = 10; // after a fetch, rest for this many times as long as it took

/** A report that is fetched again whenever what it describes has changed. */
class Fetched {
  data = null;
  problem = null; // why the last fetch failed
  #load;
  #show;
  #version;
  #restsUntil = 0;

  /** `load` fetches the report, and `show` is called after each attempt. */
  constructor(load, show) {
    this.#load = load;
    this.#show = show;
  }

  /** Fetches the report unless it is of this `version` already. Call it at every poll. */
  async refresh(version) {
    const began = performance.now();
    if (version === this.#version || began < this.#restsUntil) return;
    this.#restsUntil = Infinity;
    try {
      this.data = await this.#load();
      this.problem = null;
      this.#version = version;
    } catch (error) {
      this.problem = error.message;
    }
    const ended = performance.now();
    this.#restsUntil = ended + Math.min(REST_FACTOR * (ended - began), PATIENCE_MS);
    this.#show();
  }
}
