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

      # A job in trouble. A series that is new and not zero has risen before its first scrape, which `increase` misses.
      - alert: TaskwardCrashLoop
        expr: sum without (cause) (increase(taskward_job_failures_total[10m])) >= 3 or sum without (cause) (taskward_job_failures_total unless taskward_job_failures_total offset 10m) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Tasks of this job have failed 3 times in 10 minutes. `taskward why` has the cause."
      - alert: TaskwardOutOfMemory
        expr: increase(taskward_job_oom_kills_total[10m]) > 0 or (taskward_job_oom_kills_total > 0 unless taskward_job_oom_kills_total offset 10m)
        labels: {severity: warning}
        annotations:
          summary: "The kernel has killed a process of this job for lack of memory. `taskward why` names the victim and the limit."
      - alert: TaskwardCheckFailing
        expr: taskward_job_failing_checks > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A check of this job has been failing for 2 minutes. `taskward why` has its last result."
      - alert: TaskwardLaunchFailed
        expr: taskward_job_last_failure_timestamp_seconds > taskward_job_last_success_timestamp_seconds
        labels: {severity: warning}
        annotations:
          summary: "The last launch of this periodic or parameterized job has failed. `taskward why` has the cause."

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
          summary: "BPF is off, or partly off. `taskward doctor` says what is lost, and why."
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
        expr: taskward_oldest_wait_seconds{reason=~"port|servers|artifact|supply|engine|image|stop|shortage|volume"} > 900
        labels: {severity: warning}
        annotations:
          summary: "A task has waited over 15 minutes for something outside. `taskward why` says what."
