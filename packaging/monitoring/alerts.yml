# Prometheus alert rules. Add this file to `rule_files`.
groups:
  - name: taskward
    rules:
      # A collection that hangs, and work that queues behind our own machinery.
      - alert: TaskwardCollectionStuck
        expr: taskward_collections_stuck > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "An ended allocation's directory cannot be removed. `taskward gc` names it."
      - alert: TaskwardWaitingOnItself
        expr: taskward_oldest_wait_seconds{reason=~"setup|start|cleanup"} > 120
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A task has waited over 2 minutes for the node itself. Check its disks, and `taskward why`."

      # An allocation that is blocked on the one before it.
      - alert: TaskwardBlockedOnPrevious
        expr: taskward_oldest_wait_seconds{reason="predecessor"} > 300
        labels: {severity: critical}
        annotations:
          summary: "An allocation has waited over 5 minutes for its predecessor to end. See `taskward why`."

      # A port with two claimants. An `attempted` bind was turned away, and the one who tried is told as `refused`.
      - alert: TaskwardPortCollision
        expr: increase(taskward_port_collisions_total{kind!="attempted"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A task's port was wanted or held by someone else. `taskward ports` names the holder."

      # Work that is pending on a node which the servers cannot reach, or which is gone.
      - alert: TaskwardHeartbeatLate
        expr: taskward_heartbeat_age_seconds > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No server has taken a heartbeat for a minute, so the node's work will be given up. See the agent's log."
      - alert: TaskwardAgentDown
        expr: up == 0 and on (job, instance) last_over_time(taskward_build_info[30d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The agent does not answer. Its tasks run on, and none is restarted. See `systemctl status taskward`."

      # A task that is shown as starting, and is really running.
      - alert: TaskwardStartingButRunning
        expr: taskward_tasks_unreported > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A task has processes, and its status has not been `running` for 2 minutes. See `taskward why`."

      # What weakens the guarantees.
      - alert: TaskwardSupervisorMissing
        expr: taskward_supervisor_connected == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No supervisor answers, so nothing starts and no exit is reported. See `systemctl status taskward-supervisor`."
      - alert: TaskwardStoreFailing
        expr: increase(taskward_store_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The store cannot be written, so new work waits. Check the data directory's disk."
      - alert: TaskwardBpfOff
        expr: taskward_bpf_active == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Ports are not guarded, and some exits will be unknown. `taskward doctor` says why."
      - alert: TaskwardOutputDropped
        expr: increase(taskward_log_dropped_bytes_total[10m]) > 0 or increase(taskward_log_gaps_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Output of tasks could not be written. `taskward events` has the cause."
      - alert: TaskwardSlowNetwork
        expr: taskward_oldest_wait_seconds{reason="network"} > 300
        labels: {severity: warning}
        annotations:
          summary: "A task has waited over 5 minutes for its group's network. Look for a CNI plugin that hangs."
      - alert: TaskwardLongOutsideWait
        expr: taskward_oldest_wait_seconds{reason=~"port|servers|artifact|supply|engine|image|stop"} > 900
        labels: {severity: warning}
        annotations:
          summary: "A task has waited over 15 minutes for something outside. `taskward why` says what."
