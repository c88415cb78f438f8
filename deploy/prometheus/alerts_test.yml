# Each alert is silent at the first time, and fires at the second.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="pinfold", instance="a"}', values: '0x20'}
      - {series: 'up{job="pinfold", instance="b"}', values: '1x10 0x10'}
    alert_rule_test:
      - {alertname: PinfoldDown, eval_time: 9m}
      - alertname: PinfoldDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No pinfold replica answers.

  - interval: 1m
    input_series:
      - {series: 'pinfold_turns_total{status="completed"}', values: '0+100x60'}
      - {series: 'pinfold_turns_total{status="failed"}', values: '0+1x30 50+20x30'}
    alert_rule_test:
      - {alertname: PinfoldTurnsFailing, eval_time: 29m}
      - alertname: PinfoldTurnsFailing
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Over 5% of turns fail. The inspector lists their causes.

  - interval: 1m
    input_series:
      - {series: 'pinfold_events_total{type="pin.demoted"}', values: '0x10 1x10'}
    alert_rule_test:
      - {alertname: PinfoldPinDemoted, eval_time: 9m}
      - alertname: PinfoldPinDemoted
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A rule is no longer pinned, so a fold may take it. See the pin.demoted events.

  - interval: 1m
    input_series:
      - {series: 'pinfold_events_total{type="reply.undercounted"}', values: '0x10 1x10'}
    alert_rule_test:
      - {alertname: PinfoldBackendCutsPrompts, eval_time: 9m}
      - alertname: PinfoldBackendCutsPrompts
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The backend reports far fewer tokens than were sent, so it may be cutting pins. Check its window.

  - interval: 1m
    input_series:
      - {series: 'pinfold_cost_total', values: '0+1x120 122+2x180'}
      - {series: 'pinfold_cost_unedited_total', values: '0+1x300'}
    alert_rule_test:
      - {alertname: PinfoldCostsMoreThanItSaves, eval_time: 2h}
      - alertname: PinfoldCostsMoreThanItSaves
        eval_time: 5h
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The bill is over 10% above the estimate for unedited histories. Run `pinfold report --by conversation`.

  - interval: 1m
    input_series:
      - {series: 'pinfold_billed_tokens_total{kind="input"}', values: '0+100x1700'}
      - {series: 'pinfold_billed_tokens_total{kind="cache_read"}', values: '0+900x1560 1404000x140'}
    alert_rule_test:
      - {alertname: PinfoldCacheHitsFell, eval_time: 26h}
      - alertname: PinfoldCacheHitsFell
        eval_time: 28h
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The cache hit rate is under half of yesterday's. Something changes the start of each prompt.
