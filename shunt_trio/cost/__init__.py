"""What a turn costs, and what the user can afford.

| File | Job |
|---|---|
| `prices`, `parts` | Turn tokens into dollars, and split a cost by what it paid for |
| `prompt_cache` | Know which tokens each backend has cached |
| `miss`, `causes`, `changes` | Describe a cache miss, and find its cause |
| `keep_warm`, `pauses` | Decide when to refresh a cache, and for how long that pays |
| `wallet` | Say who pays for a turn, and which limits apply |
| `allowances`, `subscription` | Read and keep a subscription's limits and the config's budgets |
"""
