#!/guest/bin/sh
# The kernel's rootfs has no parent mount, so pivot_root refuses it. Move to an ordinary tmpfs.
set -e
export PATH=/guest/bin
mkdir /new
mount -t tmpfs -o mode=0755 root /new
cp -a /guest/. /new
exec switch_root /new /init
