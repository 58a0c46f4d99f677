# Dumps the database of `database.nomad.hcl` every night, and keeps two weeks of dumps. It needs a host volume named
# `backups`, which the user `nobody` owns. `taskward launch backup` runs it now.

job "backup" {
  type = "batch"

  periodic {
    crons            = ["30 3 * * *"]
    prohibit_overlap = true
  }

  group "backup" {
    volume "backups" {
      type   = "host"
      source = "backups"
    }

    task "dump" {
      driver = "exec"

      volume_mount {
        volume      = "backups"
        destination = "/backups"
      }

      # With `env`, each line of the file becomes a variable of the task.
      template {
        destination = "secrets/database.env"
        env         = true
        once        = true
        data        = <<-EOT
          PGUSER=postgres
          PGPASSWORD={{ with nomadVar "app/database" }}{{ .password.Value | toJSON }}{{ end }}
          {{ range nomadService "database" }}
          PGHOST={{ .Address }}
          PGPORT={{ .Port }}
          {{ end }}
        EOT
      }

      # A dump gets its name only once it is whole.
      config {
        command = "sh"
        args = ["-ec", <<-SH
          umask 077
          file=/backups/$(date +%Y%m%d-%H%M%S).sql
          pg_dump --file /backups/partial postgres
          mv /backups/partial $file
          find /backups -name '*.sql' -mtime +14 -delete
          echo "wrote $file"
          SH
        ]
      }
    }
  }
}
