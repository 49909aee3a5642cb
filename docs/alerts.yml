# Prometheus rules for gateways and collectors that are scraped as the job "wake".
groups:
  - name: wake
    rules:
      - alert: WakeDown
        expr: up{job="wake"} == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "A gateway or a collector is down"}
      - alert: WakeRefusesEveryCall
        expr: wake_brake_healthy == 0
        for: 30s
        labels: {severity: page}
        annotations: {summary: "The gateway can't check its brake, so it refuses every call"}
      - alert: WakeHaltNotStored
        expr: wake_brake_unsaved_halts > 0
        labels: {severity: page}
        annotations: {summary: "A halt holds on one gateway alone"}
      - alert: WakeLosesEvents
        expr: increase(wake_spool_lost_events_total[5m]) > 0
        labels: {severity: page}
        annotations: {summary: "Calls are going unrecorded"}
      - alert: WakeSpoolHalfFull
        expr: wake_spool_bytes / wake_spool_max_bytes > 0.5
        labels: {severity: page}
        annotations: {summary: "Calls will soon go unrecorded"}
      - alert: WakeLogUnwritable
        expr: absent(wake_collector_ready == 1)
        for: 1m
        labels: {severity: page}
        annotations: {summary: "No collector can write the log"}
      - alert: WakeExportFails
        expr: wake_export_up == 0
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "A gateway can't reach the collector, or has no SVID to sign with"}
      - alert: WakeChangeUnconfirmed
        expr: increase(wake_brake_unconfirmed_total[1h]) > 0
        labels: {severity: ticket}
        annotations: {summary: "A replica or an SDK process did not confirm a change"}
      - alert: WakeInvalidEvent
        expr: increase(wake_collector_events_total{outcome="invalid"}[1h]) > 0
        labels: {severity: ticket}
        annotations: {summary: "Somebody sent a forged or malformed event"}
      - alert: WakeEventDropped
        expr: increase(wake_log_dropped_events_total[1h]) > 0
        labels: {severity: ticket}
        annotations: {summary: "The collector could not log an event"}
      - alert: WakeFault
        expr: increase(wake_gateway_faults_total[1h]) > 0
        labels: {severity: ticket}
        annotations: {summary: "Wake ended a call by a fault of its own. Its output has the cause"}
      - alert: WakeBusy
        expr: rate(process_cpu_seconds_total{job="wake"}[5m]) > 0.7
        labels: {severity: ticket}
        annotations: {summary: "The process is near its one core, which slows halts"}
