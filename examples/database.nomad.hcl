# PostgreSQL from Debian's package, in a sandbox, with its data in a host volume. It needs:
#
#   - the package `postgresql`, whose own service can be disabled;
#   - a host volume named `database`, which the user `nobody` owns;
#   - a password, from `taskward var put app/database password=...`.

job "database" {
  group "database" {
    network {
      port "sql" {}
    }

    volume "data" {
      type   = "host"
      source = "database"
    }

    update {
      min_healthy_time = "1s"
    }

    # Other jobs find its address by this name.
    service {
      provider = "nomad"
      name     = "database"
      port     = "sql"

      check {
        type     = "tcp"
        interval = "2s"
        timeout  = "1s"
      }
    }

    task "postgres" {
      driver = "exec"

      # SIGINT asks PostgreSQL to shut down in order, and it gets this long for that.
      kill_signal  = "SIGINT"
      kill_timeout = "30s"

      volume_mount {
        volume      = "data"
        destination = "/data"
      }

      # `secrets` is in memory, and only this task can read it.
      template {
        destination = "secrets/password"
        data        = "{{ with nomadVar \"app/database\" }}{{ .password }}{{ end }}"
        once        = true
      }

      env {
        PGDATA = "/data/postgres"
        PGHOST = "/tmp"
        PGPORT = "${NOMAD_PORT_sql}"
        PGUSER = "postgres"
      }

      config {
        command = "sh"
        args = ["-ec", <<-SH
          PATH=$(printf '%s\n' /usr/lib/postgresql/*/bin | tail -n 1):$PATH
          if [ ! -e $PGDATA ]; then
            rm -rf $PGDATA.new
            initdb -D $PGDATA.new -U postgres -E UTF8 --no-locale --pwfile secrets/password --auth-local trust --auth-host scram-sha-256
            echo "host all all samehost scram-sha-256" >> $PGDATA.new/pg_hba.conf
            mv $PGDATA.new $PGDATA
          fi
          exec postgres -h $NOMAD_IP_sql -k $PGHOST
          SH
        ]
      }

      resources {
        memory = 512
      }
    }
  }
}
