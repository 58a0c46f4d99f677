# Makes the guest a host that tests can run on.
mkdir -p /dev /proc /root /run /sys /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs -o mode=1777 tmpfs /tmp
mount -t devtmpfs devtmpfs /dev
mkdir /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs -o mode=1777 tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s /proc/self/fd/0 /dev/stdin
ln -s /proc/self/fd/1 /dev/stdout
ln -s /proc/self/fd/2 /dev/stderr

for module in /lib/modules/*.ko; do
    [ ! -e "$module" ] || insmod "$module"
done
if grep -qw taskward.disk /proc/cmdline; then
    # The drive is probed in the background.
    until [ -b /dev/nvme0n1 ]; do sleep 0.1; done
    mkdir /disk
    # Nothing is written back unasked, so a power cut loses all that was not synced.
    echo 0 > /proc/sys/vm/dirty_writeback_centisecs
    mount -t ext4 -o commit=3600 /dev/nvme0n1 /disk
fi
hostname guest
ip link set lo up
# The soft limit stays at 1,024, as on a real host.
ulimit -H -n 524288
