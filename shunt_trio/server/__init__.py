"""The running gateway: its process, its connections and its endpoints.

Start with `turn`, which takes one request from the client to an upstream and back.

| Files | Job |
|---|---|
| `process`, `shutdown`, `systemd` | Start, listen, and stop without cutting a turn short |
| `reload`, `broken_config` | Put an edited config in force, or stand in while none loads |
| `connection`, `client_socket`, `http1`, `http2` | Speak HTTP to clients |
| `app`, `admission`, `faults` | Pick the endpoint, decide who may use it, and catch errors |
| `exchange`, `content_coding` | Read one request, and write its response |
| `gateway` | Hold the state that all requests share |
| `turn`, `router_calls`, `relay`, `background_jobs` | Serve a turn |
| `keep_warm`, `refresh`, `miss_finder` | Keep prompt caches warm, and explain their misses |
| `saving` | Write the ledger and the routers' state to disk |
| `control`, `project_pins` | Take hooks, pins and requests to stop |
| `status`, `report_endpoints`, `model_list`, `codex` | Answer the endpoints that only report |
| `captures`, `capture_endpoint` | Pass copies of turns to `shunt capture` |
"""
