# Prometheus rules for `featurectl worker monitor` and `featurectl serve`. docs/monitoring.md describes the metrics.
groups:
  - name: featurectl
    rules:
      - alert: FeatureSkewUnexplained
        expr: featurectl_skew_mismatch_rate{cause="unexplained"} > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.feature }} of {{ $labels.service }} was served a value that no event accounts for."
      - alert: FeatureSkew
        expr: featurectl_skew_alarm == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Serving differs from training. Run `featurectl skew {{ $labels.service }}` for the cause."
      - alert: FeatureDrift
        expr: featurectl_drift_alarm == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.feature }} has drifted. Run `featurectl drift {{ $labels.name }}`."
      - alert: FeatureMonitorFailing
        expr: featurectl_monitor_failed == 1 or time() - featurectl_monitor_last_run_timestamp_seconds > 1800
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Skew or drift is not being checked. The monitor's log has the cause."
      - alert: FeatureLogDropping
        expr: rate(featurectl_log_dropped_rows_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The feature log is losing rows. Lower `log_sample_rate`, or raise `log_buffer`."
