# Prometheus alerts for a fleet. List this file under `rule_files`, and fit the thresholds to your service.
groups:
  - name: caches
    rules:
      - alert: CacheServesStaleData
        expr: sum by (job, cache) (increase(cache_diverged_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.cache }} served values that differ from the origin"
          description: Some write does not invalidate it. The log has each key and its age.

      - alert: CacheRedisIsDown
        expr: max by (job, instance) (cache_redis_breaker_open) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis"
          description: Reads go on with more origin loads, invalidations wait, and permits are refused.

      - alert: CacheNodeHearsNoInvalidations
        expr: min by (job, instance) (cache_redis_subscribed) == 0 unless max by (job, instance) (cache_redis_breaker_open) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is not subscribed to the other nodes' notices"
          description: Its copies may be stale for up to local_ttl.

      - alert: CacheInvalidationsAreStuck
        expr: min_over_time(cache_invalidations_retrying[2m]) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has invalidations that Redis has not confirmed"
          description: Other nodes may serve the old values. They are lost if this process ends.

      - alert: CacheLoadsAreFailing
        expr: sum by (job, cache) (rate(cache_errors_total{kind="load"}[5m])) / sum by (job, cache) (rate(cache_loads_total[5m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over a tenth of the loads of {{ $labels.cache }} fail"

      - alert: CacheValuesCannotBeShared
        expr: sum by (job, cache) (rate(cache_errors_total{kind=~"unreadable|unencodable"}[10m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.cache }} has values that Redis cannot carry, or that cannot be read back"
          description: Each node loads them for itself. The log says why.

      - alert: CacheIsTurnedOff
        expr: max by (job, cache) (cache_turned_off) > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "An operator has left {{ $labels.cache }} turned off"

      - alert: CacheMemoryIsFull
        expr: >-
          cache_memory_bytes / cache_memory_max_bytes > 0.95
          and on (job, instance) sum by (job, instance) (rate(cache_evictions_total[10m])) > 0.5 * sum by (job, instance) (rate(cache_loads_total[10m]))
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} keeps evicting live entries to stay within max_memory"

      - alert: CacheLimitRefusesCallers
        expr: sum by (job, limit) (rate(cache_permits_refused_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The concurrency limit {{ $labels.limit }} keeps refusing callers"

      - alert: CacheRateRefusesCallers
        expr: sum by (job, rate) (rate(cache_rate_refused_total[5m])) > 0.1 * sum by (job, rate) (rate(cache_rate_admitted_total[5m]))
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The rate limit {{ $labels.rate }} refuses more than one caller for every ten that it admits"

      - alert: CacheBudgetMayHaveLostCredit
        expr: sum by (job, budget) (increase(cache_budget_in_doubt_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "A statement of the budget {{ $labels.budget }} has an unknown outcome"
          description: The log has each key and amount.

      - alert: CacheFeedIsFailing
        expr: max by (job, feed) (cache_feed_failing) > 0 or max by (job, feed) (cache_feed_working) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The database feed {{ $labels.feed }} fails, or no node works on it"
          description: Changes to its tables may not be reaching the caches. The admin page has the error.

      - alert: CacheFeedIsBehind
        expr: max by (job, feed) (cache_feed_lag_seconds) > 10
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Changes wait for over ten seconds in the database feed {{ $labels.feed }}"
