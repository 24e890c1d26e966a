"""`shunt replay` answers "what should I run, and what will it cost?" from past sessions.

| File | Job |
|---|---|
| `transcripts`, `requests` | Read Claude Code's files, and rebuild the turns behind them |
| `recorded` | Price those turns as they happened, and find their cache misses |
| `options` | Price them on one model alone, and under each router |
| `simulation`, `keep_warm` | Run the server's own routers and keep-warm, without a network |
| `comparison` | Put each session through all of that, and keep the sums |
| `results`, `timelines` | Show the sums as text or JSON, and gather the data for a page |
"""
