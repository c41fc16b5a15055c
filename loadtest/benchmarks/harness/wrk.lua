-- Posts a random user in each request, and ends by printing one line of JSON for wrk.py.

local headers = { ["Content-Type"] = "application/json" }
local prefix, users, k

function init(args)
  prefix, users, k = args[1], tonumber(args[2]), tonumber(args[3])
  math.randomseed(tonumber(args[4]))
end

function request()
  local body = string.format('{"user":"%s%d","k":%d}', prefix, math.random(users) - 1, k)
  return wrk.format("POST", nil, headers, body)
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests_per_s":%f,"p50_ms":%f,"p99_ms":%f,"failed":%d}',
    summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1000,
    latency:percentile(99) / 1000,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout
  ))
end
