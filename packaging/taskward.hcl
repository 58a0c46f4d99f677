# Taskward reads every *.hcl and *.json file in this directory, in the order of their names. The
# format is that of Nomad's client. With nothing set, the node runs standalone.
#
# Check a change with `taskward doctor --config /etc/taskward.d`, and apply it with
# `systemctl restart taskward`, which leaves tasks running.
# Every setting is in configuration.md, under share/doc/taskward/docs.

#data_dir   = "/var/lib/taskward"
#datacenter = "dc1"
#log_level  = "info"
#log_json   = false

# The status page, /metrics and health. They need no credentials, and change nothing.
#bind_addr = "127.0.0.1"
#ports {
#  http = 4646
#}

client {
  # To join a Nomad cluster, name its servers.
  #servers = ["nomad.example.com:4647"]

  #min_dynamic_port = 20000
  #max_dynamic_port = 32000

  # A directory that jobs may mount.
  #host_volume "data" {
  #  path = "/srv/data"
  #}
}

# raw_exec runs a task with no isolation. It is on when standalone, and off in a cluster.
#plugin "raw_exec" {
#  config {
#    enabled = false
#  }
#}

taskward {
  # Members of this group may use the API without sudo, which makes them as good as root.
  #api_group = "taskward"

  # Names under which the status page is served, beyond addresses and this machine's own.
  #http_hosts = ["node1.example.com"]

  # Refuse to start, and not just warn, if the kernel will not load the BPF programs.
  #bpf = "required"
}
