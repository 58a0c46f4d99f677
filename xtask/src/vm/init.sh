#!/bin/sh
# The guest's pid 1. If set-up fails it exits, and the kernel panics with the cause on its console.
set -e
export PATH=/usr/local/bin:/usr/bin:/bin HOME=/root

. /etc/command
if [ $$ = 1 ]; then
    . /etc/setup
    # It runs this script again, as a service.
    [ ! -x /lib/systemd/systemd ] || exec /lib/systemd/systemd --unit=tests.service
fi

# The second serial port, so that kernel messages never land in the middle of a line.
exec </dev/null >/dev/ttyS1 2>&1
stty -F /dev/ttyS1 115200 -opost
echo "guest: booted Linux $(uname -r)"

export TASKWARD_BIN=/usr/local/bin/taskward TASKWARD_WORKLOAD=/usr/local/bin/workload
export TASKWARD_GUEST=1 CI=true TASKWARD_TEST_PATIENCE=6
unset TERM
# While the shell waits for this child it reaps every other, orphans included.
status=0
"$@" || status=$?

printf '\nguest: verdict: exit status %s\n' "$status"
# Changing a terminal's settings first waits for its output to drain.
stty -F /dev/ttyS1 -opost
# With no sync and no unmount: to the disk, this is a power cut.
poweroff -n -f
