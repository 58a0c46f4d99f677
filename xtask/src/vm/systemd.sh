#!/bin/bash
# Runs in the guest as a service, once at each of two boots.
exec </dev/null >/dev/ttyS1 2>&1
stty -F /dev/ttyS1 115200 -opost
echo "guest: booted Linux $(uname -r), $(systemctl --version | head -1)"
set -Eeuo pipefail
cd /root
for module in /lib/modules/*.ko; do insmod "$module"; done

finish() {
    status=$?
    if [ $status != 0 ]; then
        journalctl --no-pager -n 80 -u 'taskward*' || true
        taskward status web || true
    fi
    echo "guest: verdict: exit status $status"
    stty -F /dev/ttyS1 -opost
    systemctl poweroff --force --force
}
trap finish EXIT
trap 'echo "failed at line $LINENO: $BASH_COMMAND"' ERR

step() { echo "== $*"; }
# Repeats a command until it succeeds.
await() {
    local deadline=$((SECONDS + 90))
    until "$@" >/dev/null 2>&1; do
        [ $SECONDS -lt $deadline ] || { echo "never true: $*"; return 1; }
        sleep 0.2
    done
}
lacks() { if grep -E "$@"; then return 1; fi; }
main_pid() { systemctl show --value --property MainPID "$1"; }
is_replaced() { [ "$(main_pid "$1")" != "$2" ] && systemctl is-active "$1"; }
is_healthy() { curl --fail --silent http://127.0.0.1:4646/v1/agent/health; }
live() { taskward status web --json | jq '[.[] | select(.ClientStatus == "running")]'; }
pids() { live | jq -r '.[].TaskStates.server | [.Events[] | select(.Type == "Started")][-1].Details.pid' | sort | xargs; }
runs_two() { [ "$(live | jq length)" = 2 ]; }
serves() {
    for address in $addresses; do curl --fail --silent "http://$address" | grep 'Hello from web' >/dev/null || return 1; done
}
unharmed() { await is_healthy && serves && [ "$(pids)" = "$first_pids" ]; }
note_tasks() {
    first_pids=$(pids)
    addresses=$(live | jq -r '.[].AllocatedResources.Shared.Ports[] | "\(.HostIP):\(.Value)"')
    await serves
}
memory_limit() { cat "/sys/fs/cgroup$(cut -d: -f3 "/proc/$1/cgroup")/memory.max"; }
says_hello() { "$1" dev hello.nomad.hcl | grep 'Hello, world!'; }
has_printed() { [ "$(taskward logs polite | xargs)" = "$*" ]; }
nothing_is_left() {
    [ ! -e /sys/fs/cgroup/system.slice/taskward-tasks.service ] && lacks taskward /proc/mounts
}
examples=/usr/share/taskward/examples

first_boot() {
    step "The package installs, and its units become ready"
    dpkg --install old/*.deb
    for unit in taskward taskward-supervisor taskward-holder taskward-tasks; do systemctl is-active $unit; done
    systemd-analyze verify --man=no /usr/lib/systemd/system/taskward*.service
    taskward doctor
    journalctl -u taskward | lacks 'WARN|ERROR'

    step "The examples run, from the package and from cargo install"
    cp $examples/hello.nomad.hcl .
    says_hello taskward
    says_hello cargo/bin/taskward

    step "An empty unit of tasks comes back if its process is killed"
    agent=$(main_pid taskward)
    kill -KILL "$(main_pid taskward-tasks)"
    await is_replaced taskward "$agent"
    await is_healthy

    step "Tasks run in the delegated unit, with their limits"
    taskward run $examples/web.nomad.hcl
    note_tasks
    grep taskward-tasks.service "/proc/${first_pids%% *}/cgroup"
    systemctl daemon-reload
    systemctl daemon-reexec
    [ "$(memory_limit "${first_pids%% *}")" = $((32 << 20)) ]
    if systemctl restart taskward-tasks; then false; fi

    for unit in taskward taskward-supervisor taskward-holder; do
        step "Restarting, stopping and killing $unit leaves them running"
        systemctl restart $unit; unharmed
        systemctl stop $unit; serves
        systemctl start $unit; unharmed
        old=$(main_pid $unit)
        kill -KILL "$old"
        await is_replaced $unit "$old"
        unharmed
    done

    step "The watchdog replaces both when they are frozen"
    agent=$(main_pid taskward) supervisor=$(main_pid taskward-supervisor)
    kill -STOP "$agent" "$supervisor"
    await is_replaced taskward "$agent"
    await is_replaced taskward-supervisor "$supervisor"
    unharmed
    [ "$(journalctl | grep -c 'Watchdog timeout')" = 2 ]

    step "After an upgrade the new agent works with the old supervisor, and then replaces it"
    agent=$(main_pid taskward) supervisor=$(main_pid taskward-supervisor)
    dpkg --install new/*.deb
    is_replaced taskward "$agent"
    is_healthy
    [ "$(main_pid taskward-supervisor)" = "$supervisor" ]
    await is_replaced taskward-supervisor "$supervisor"
    unharmed
    [ "$(stat -L -c %i "/proc/$(main_pid taskward-supervisor)/exe")" = "$(stat -c %i /usr/bin/taskward)" ]

    step "The unit of tasks outlives its own process, and an exit is exact while both others are stopped"
    kill -KILL "$(main_pid taskward-tasks)"
    systemctl stop taskward taskward-supervisor
    serves
    kill -USR1 "${first_pids%% *}"
    systemctl start taskward
    taskward events web | grep SIGUSR1

    cat >polite.nomad.hcl <<'JOB'
job "polite" {
  group "main" {
    task "main" {
      driver       = "raw_exec"
      kill_signal  = "SIGUSR1"
      kill_timeout = "30s"
      config {
        command = "/bin/sh"
        args    = ["-c", "trap 'sleep 2; echo goodbye; exit 3' USR1; echo ready; while :; do sleep 1; done"]
      }
    }
  }
}
JOB
    taskward run --detach polite.nomad.hcl
    await has_printed ready

    trap - EXIT
    touch rebooted
    echo "guest: rebooting"
    systemctl reboot
}

second_boot() {
    step "The service returns after a reboot"
    await runs_two
    note_tasks

    step "The shutdown stopped a task with its own signal, and kept its last output and its exit"
    await has_printed ready goodbye ready
    taskward events polite | grep 'Exit Code: 3'

    step "Removing the package ends its tasks, and leaves no cgroup or mount"
    dpkg --purge taskward
    for pid in $first_pids; do [ ! -e "/proc/$pid" ]; done
    await nothing_is_left

    step "The tarball works too, with another data directory"
    tar --extract --strip-components=1 --directory=/usr/local --file old/*.tar.gz
    hash -r
    mkdir -p /etc/taskward.d
    echo 'data_dir = "/opt/nomad/data"' >/etc/taskward.d/node.hcl
    systemctl daemon-reload
    systemctl enable --now taskward
    taskward run /usr/local/share/taskward/examples/web.nomad.hcl
    note_tasks
    [ -e /opt/nomad/data/api.sock ]
    taskward stop web

    step "A teardown is not undone"
    taskward teardown
    for unit in taskward taskward-supervisor taskward-holder; do [ "$(systemctl show --value --property ActiveState $unit)" = inactive ]; done
    lacks /opt/nomad /proc/mounts
}

if [ -e rebooted ]; then second_boot; else first_boot; fi
