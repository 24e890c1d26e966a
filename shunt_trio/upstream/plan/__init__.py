"""Using a ChatGPT plan, by OpenAI's "Sign in with ChatGPT" for open-source tools.

`sign_in` turns the user's consent into a *login*, which `files` keeps. A login has an access token,
which lasts an hour, and a refresh token, which buys the next pair from the `issuer` and is spent by
that. `tokens` gives a turn its access token, and refreshes it in time.

The gateway never imports `sign_in`: only `shunt login` does.
"""
