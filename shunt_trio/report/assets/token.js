// The token of a gateway that wants one. It is kept as it was typed, until the tab is closed.

const typedToken = () => sessionStorage.getItem("token");

/** Where the system cannot say who connects, the link from `shunt status` ends in the owner's secret. */
function ownerHeaders() {
  const given = window.location.hash.match(/^#secret=([\w-]+)$/);
  if (given) {
    sessionStorage.setItem("secret", given[1]);
    window.history.replaceState(null, "", window.location.pathname);
  }
  const secret = sessionStorage.getItem("secret");
  return secret ? { "x-shunt-admin-token": secret } : {};
}

/**
 * Returns the token in a pasted line. A line of `shunt env` has `header: TOKEN`, which in JSON may be
 * followed by `\n` and another header. A line of shunt.env has `name:TOKEN,name:TOKEN`.
 */
const tokenWithin = (text) => (text.match(/\w: (\S+?)['"]?[;,]?(?:\s|$|\\n[\w-]+: )/) ?? text.match(/:([^,]+?)['"]?(?:,|$)/))?.[1];

/** A bare token may have a colon in it too, so both readings are sent. The gateway tries each. */
function tokenHeaders(typed) {
  if (!typed) return ownerHeaders();
  const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));
  return { authorization: `Bearer ${asBytes(typed)}`, "x-api-key": asBytes(tokenWithin(typed) ?? "") };
}

function showTokenForm({ wasRefused }) {
  if (wasRefused) {
    sessionStorage.removeItem("token");
    fill(byId("refusal"), "✕ That token was not accepted.");
  }
  if (!byId("login").hidden) return;
  byId("login").hidden = false;
  byId("token").focus();
}

function hideTokenForm() {
  byId("login").hidden = true;
  fill(byId("refusal"));
}

function whenTokenIsGiven(then) {
  byId("login").onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", printable(byId("token").value).trim());
    byId("login").reset();
    fill(byId("refusal"));
    then();
  };
}
