# Two web servers behind a proxy. It needs nginx, a local Consul, the agent's `vault` block, and a Vault policy
# named `stack` that can read the secret.
#
#   vault kv put secret/stack greeting=hello
#   taskward run examples/consul-vault.nomad.hcl
#   curl localhost:8080
#   taskward run --var release=2 examples/consul-vault.nomad.hcl   # drops no request

variable "release" {
  default = "1"
}

variable "nginx" {
  default = "/usr/sbin/nginx"
}

locals {
  arguments = ["-p", "${NOMAD_TASK_DIR}", "-e", "stderr", "-c", "${NOMAD_SECRETS_DIR}/nginx.conf"]
  preamble  = <<-EOT
    daemon off;
    pid nginx.pid;
    events {}
    http {
      access_log off;
      %{for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]}${kind}_temp_path ${kind}; %{endfor}
  EOT
}

job "stack" {
  group "web" {
    count = 2

    network {
      port "http" {}
    }

    # One at a time, and the next only once this one's check passes.
    update {
      min_healthy_time = "1s"
    }

    # The server does not start unless this has succeeded.
    task "migrate" {
      driver = "raw_exec"

      lifecycle {
        hook = "prestart"
      }

      config {
        command = "sh"
        args    = ["-c", "echo ${var.release} > $NOMAD_ALLOC_DIR/data/schema"]
      }
    }

    task "server" {
      driver = "raw_exec"
      user   = "nobody"

      # It leaves Consul, and so the proxy, this long before it is asked to finish its requests.
      shutdown_delay = "3s"
      kill_signal    = "SIGQUIT"

      config {
        command = var.nginx
        args    = local.arguments
      }

      vault {
        policies = ["stack"]
      }

      template {
        destination = "secrets/nginx.conf"
        data        = <<-EOT
          ${local.preamble}
            server {
              listen {{ env "NOMAD_ADDR_http" }};
              location = /schema { root {{ env "NOMAD_ALLOC_DIR" }}/data; }
              location / { return 200 "{{ (secret "secret/stack").Data.data.greeting }} from release ${var.release}\n"; }
            }
          }
        EOT
      }

      service {
        name = "stack-web"
        port = "http"

        check {
          type     = "http"
          path     = "/schema"
          interval = "1s"
          timeout  = "1s"
        }
      }
    }
  }

  group "proxy" {
    network {
      port "http" {
        static = 8080
      }
    }

    update {
      min_healthy_time = "1s"
    }

    task "proxy" {
      driver = "raw_exec"
      user   = "nobody"

      config {
        command = var.nginx
        args    = local.arguments
      }

      # Consul lists only those whose checks pass, and nginx reloads without closing its port.
      template {
        destination   = "secrets/nginx.conf"
        change_mode   = "signal"
        change_signal = "SIGHUP"
        splay         = "0s"
        data          = <<-EOT
          ${local.preamble}
            upstream web {
              {{ range service "stack-web" }}server {{ .Address }}:{{ .Port }};
              {{ else }}server 127.0.0.1:1 down;
              {{ end }}
            }
            server {
              listen {{ env "NOMAD_PORT_http" }};
              location / { proxy_pass http://web; }
            }
          }
        EOT

        # The default of 5 s would outlast a server's shutdown_delay.
        wait {
          min = "100ms"
          max = "500ms"
        }
      }

      # It may start before Consul lists a server. The deployment waits until it reaches one.
      service {
        name = "stack-proxy"
        port = "http"

        check {
          type     = "http"
          path     = "/schema"
          interval = "1s"
          timeout  = "1s"
        }
      }
    }
  }
}
