"""Shows what the gateway has done and spent, to people and to programs.

| File | Job |
|---|---|
| `log`, `log_file` | Write a line for each turn, and keep the log's file small |
| `metrics` | Count turns for Prometheus |
| `status`, `page` | Make `/status`, the status line and the page |
| `why`, `usage` | Make the reports of the commands of those names |
| `capture` | Prepare a turn for `shunt capture`, with its secrets hidden |
| `words`, `misses`, `spending` | Put reasons, cache misses and costs into plain words |
"""
