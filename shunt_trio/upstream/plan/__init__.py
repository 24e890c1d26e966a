"""Lets turns use a ChatGPT plan, through OpenAI's "Sign in with ChatGPT" for open-source tools.

`sign_in` turns the user's consent into a *login*, which `files` keeps on disk. A login has an
access token, which lasts an hour, and a refresh token, which can be exchanged once for the next
pair. `issuer` makes those calls to OpenAI's OAuth server. `tokens` gives a turn its access token,
and refreshes the token before it expires.

Only `shunt login` imports `sign_in`. The running gateway never does.
"""
