# Alert rules for a scrape job named `pinfold`. Test them with `promtool test rules alerts_test.yml`.
groups:
  - name: pinfold
    rules:
      - alert: PinfoldDown
        expr: absent(up{job="pinfold"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No pinfold replica answers.

      - alert: PinfoldTurnsFailing
        expr: |
          sum(rate(pinfold_turns_total{status="failed"}[10m])) / sum(rate(pinfold_turns_total[10m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of turns fail. The inspector lists their causes.

      - alert: PinfoldPinDemoted
        expr: sum(increase(pinfold_events_total{type="pin.demoted"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A rule is no longer pinned, so a fold may take it. See the pin.demoted events.

      - alert: PinfoldBackendCutsPrompts
        expr: sum(increase(pinfold_events_total{type="reply.undercounted"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: The backend reports far fewer tokens than were sent, so it may be cutting pins. Check its window.

      - alert: PinfoldCostsMoreThanItSaves
        expr: sum(increase(pinfold_cost_total[6h])) > 1.1 * sum(increase(pinfold_cost_unedited_total[6h]))
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The bill is over 10% above the estimate for unedited histories. Run `pinfold report --by conversation`.

      # Against yesterday, so that a backend which reports no cache never fires it.
      - alert: PinfoldCacheHitsFell
        expr: pinfold:cache_hits:ratio1h < 0.5 * (pinfold:cache_hits:ratio1h offset 1d)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The cache hit rate is under half of yesterday's. Something changes the start of each prompt.

      - record: pinfold:cache_hits:ratio1h
        expr: |
          sum(rate(pinfold_billed_tokens_total{kind="cache_read"}[1h]))
            / sum(rate(pinfold_billed_tokens_total{kind!="output"}[1h]))
