# What the cases find in Consul, Vault, Nomad and Docker, and on a web server at port 8099.

consul() { curl -fsS -o /dev/null -X PUT --data-binary "$2" "http://127.0.0.1:8500/v1/$1"; }
# A store that was just mounted refuses writes for a moment.
vault() {
    until curl -fs -o /dev/null -H "X-Vault-Token: root" -d "$2" "http://127.0.0.1:8200/v1/$1"; do sleep 0.1; done
}

consul kv/app/name shop
consul kv/app/empty ""
consul kv/app/port 8080
consul kv/app/db/host db.internal
consul kv/app/db/user ada
consul kv/app/folder/ ""
consul kv/json '{"a": "<b>", "list": [1, 2.5, true, null], "map": {"z": 1e21, "y": 100000000}}'
consul "kv/odd/a%20b?flags=7" "two
lines"
instance() {
    consul catalog/register '{"Node": "'"$1"'", "Address": "'"$2"'", "NodeMeta": {"rack": "r-'"$1"'"},
        "TaggedAddresses": {"lan": "'"$2"'"}, "Service": {"ID": "web-'"$1"'", "Service": "web", '"$4"'},
        "Check": {"CheckID": "up", "Name": "up", "Status": "'"$3"'", "ServiceID": "web-'"$1"'"}}'
}
instance n1 192.0.2.1 passing '"Port": 81, "Tags": ["v1", "Blue"], "Meta": {"v": "1"}, "Weights": {"Passing": 5, "Warning": 1}'
instance n2 192.0.2.2 passing '"Port": 82, "Tags": ["v2", "v1"], "Address": "198.51.100.2"'
instance n3 192.0.2.3 critical '"Port": 81'
instance n4 192.0.2.4 warning '"Port": 84, "Tags": ["a.b"]'

vault sys/auth/jwt-nomad '{"type": "jwt"}'
vault auth/jwt-nomad/config '{"jwks_url": "'"$NOMAD_ADDR"'/.well-known/jwks.json", "default_role": "tasks"}'
vault sys/policy/all '{"policy": "path \"*\" { capabilities = [\"create\", \"read\", \"update\", \"list\"] }"}'
vault auth/jwt-nomad/role/tasks '{"role_type": "jwt", "bound_audiences": "vault.io", "user_claim": "nomad_job_id",
    "token_policies": "all", "token_period": "1h"}'
vault secret/data/app '{"data": {"password": "old"}}'
vault secret/data/app '{"data": {"password": "pw", "port": 5432, "ratio": 0.5, "on": true, "list": ["a", 1], "a-b": "c"}}'
vault secret/data/team/plain '{"data": {"k": "w", "password": "pw", "port": 5432}}'
vault secret/data/team/x '{"data": {"k": "v"}}'
vault sys/mounts/kv '{"type": "kv"}'
vault kv/app '{"user": "ada", "count": 12345678901234567890}'
vault sys/mounts/transit '{"type": "transit"}'
vault sys/mounts/pki '{"type": "pki"}'
vault pki/root/generate/internal '{"common_name": "root", "key_type": "ec", "ttl": "24h"}'
vault pki/roles/web '{"allow_any_name": true, "key_type": "ec", "ttl": "1h"}'
vault sys/auth/approle '{"type": "approle"}'
vault auth/approle/role/app '{"secret_id_ttl": "1h"}'

curl -fsS -o /dev/null -X PUT -d '{"Items": {"user": "ada", "password": "p&<w>", "empty": ""}}' "$NOMAD_ADDR/v1/var/app"
nomad var put nomad/jobs user=ada port=80 a-b=c >/dev/null
nomad var put plain user=ada port=80 >/dev/null
nomad var put awkward 'password=a#b "c"' >/dev/null
nomad var put team/one k=1 >/dev/null

mkdir -p www/app-1.0/bin repo
cd www
echo hi >app-1.0/README
printf '#!/bin/sh\necho tool\n' >app-1.0/bin/tool
chmod 755 app-1.0/bin/tool
echo plain >plain.txt
cp app-1.0/bin/tool tool
for format in tar tar.gz tgz tar.bz2 tar.xz tar.zst; do tar -caf "app.$format" app-1.0; done
cp app.tar.gz app.bin
busybox base64 -d >app.zip <<'EOF'
UEsDBBQAAAAAAAAAIQB6em/tAwAAAAMAAAAOAAAAYXBwLTEuMC9SRUFETUVoaQpQSwECFAMUAAAA
AAAAACEAenpv7QMAAAADAAAADgAAAAAAAAAAAAAApIEAAAAAYXBwLTEuMC9SRUFETUVQSwUGAAAA
AAEAAQA8AAAALwAAAAAA
EOF
gzip -k plain.txt
bzip2 -k plain.txt
xz -k plain.txt
sha256sum plain.txt app.tar.gz >SUMS
sha512sum -b plain.txt >STARRED
md5sum --tag app.tar.gz plain.txt >TAGGED
sha1sum plain.txt | cut -d' ' -f1 >plain.txt.sha1
mkdir -p bucket/folder/deep
for key in object folder/a folder/deep/b; do echo "$key" >"bucket/$key"; done
listing() { printf '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">%s</ListBucketResult>' "$(printf '<Contents><Key>%s</Key><LastModified>2020-01-01T00:00:00Z</LastModified><ETag>e</ETag><Size>1</Size></Contents>' "$@")"; }
listing object >listing-object
listing folder/a folder/deep/b >listing-folder
cd ../repo
git init -q -b main
git config user.name test
git config user.email test@example.invalid
mkdir sub
echo one >sub/file
git add . && git commit -qm one && git tag v1
echo two >sub/file
git commit -qam two
git clone -q --bare . ../www/repo.git
git -C ../www/repo.git update-server-info
cd ..

cat >nginx.conf <<EOF
user root;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {
        listen 127.0.0.1:8099;
        root $PWD/www;
        location = /ok { return 200 "fine"; }
        location = /busy { return 429 "busy"; }
        location = /broken { return 500 "broken"; }
        location = /moved { return 302 /ok; }
        location = /old { return 302 /gone; }
        location = /loop { return 302 /loop; }
        location = /download { return 302 /plain.txt; }
        location = /echo { return 200 "\$request_method \$http_host \$args \$http_x_word \$http_authorization"; }
        location /bucket {
            set \$signed "\$http_authorization \$args";
            if (\$signed !~ "Credential=KEY") { return 403; }
            if (\$arg_prefix ~ "^([a-z]+)") { set \$name \$1; rewrite . /listing-\$name last; }
        }
    }
}
EOF
"$TASKWARD_NGINX" -p "$PWD" -e stderr -c nginx.conf

tar -cf root.tar -C ../docker/root .
docker import -c 'ENTRYPOINT ["echo", "EP"]' -c 'CMD ["cmd"]' -c 'ENV FROM_IMAGE=yes' -c 'WORKDIR /work' root.tar test/ep:1
docker import -c 'CMD ["sh", "-c", "trap exit TERM; sleep 1000 & wait"]' root.tar test/pause:1
docker import -c 'ENV LOADED=yes' root.tar test/loaded:1
docker save -o www/image.tar test/loaded:1
docker rmi test/loaded:1 >/dev/null
