# Alert rules for the gauges of `tpbench report --format prometheus`. Name this file under `rule_files` in prometheus.yml.
# A drill, which is a run with --inject, raises none of the alerts about the machine.
groups:
  - name: tpbench
    rules:
      - alert: TpbenchWrongResult
        expr: tpbench_results{status="failed"} > 0 unless on (instance) tpbench_run_drill == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} results were wrong in the run on {{ $labels.instance }}"

      - alert: TpbenchHostListed
        expr: tpbench_host_status{status=~"faulty|unchecked"} unless on (instance) tpbench_run_drill == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} is {{ $labels.status }}: keep jobs off it, and read the report's findings"

      - alert: TpbenchRunUnfinished
        expr: tpbench_run_info{outcome=~"timed_out|incomplete|nothing_ran"} unless on (instance) tpbench_run_drill == 1
        labels: {severity: warning}
        annotations:
          summary: "The run on {{ $labels.instance }} ended as {{ $labels.outcome }}"

      # This includes what is no host's fault, such as scaling_cliff and nccl_sockets.
      - alert: TpbenchWarning
        expr: tpbench_warnings > 0 unless on (instance) tpbench_run_drill == 1
        labels: {severity: warning}
        annotations:
          summary: "The run on {{ $labels.instance }} found {{ $labels.code }}"

      # Prometheus keeps 15 days by default.
      - alert: TpbenchBusBandwidthHalved
        expr: >-
          tpbench_group_bus_bytes_per_second{op="all-reduce"}
          / quantile_over_time(0.5, tpbench_group_bus_bytes_per_second{op="all-reduce"}[14d]) < 0.5
          unless on (instance) tpbench_run_drill == 1
        labels: {severity: warning}
        annotations:
          summary: "An all-reduce on {{ $labels.nodes }} nodes has {{ $value | humanizePercentage }} of its usual bus bandwidth"

      # For a weekly run. Shorten it to fit your schedule.
      - alert: TpbenchRunOverdue
        expr: time() - tpbench_run_timestamp_seconds > 8 * 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: "The last run on {{ $labels.instance }} is over 8 days old"
