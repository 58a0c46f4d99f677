job "service" {
  update { max_parallel = 2 }
  affinity {
    attribute = "${node.class}"
    value     = "big"
  }
  spread { attribute = "${node.datacenter}" }

  group "web" {
    update { canary = 1 }
    restart { attempts = 5 }
    disconnect { lost_after = "1h" }
    ephemeral_disk { migrate = true }
    network {
      port "http" { to = 80 }
    }
    volume "data" {
      type   = "host"
      source = "data"
    }
    service {
      port = "http"
      weights { passing = 3 }
      check_restart { limit = 3 }
      check {
        type     = "http"
        path     = "/"
        interval = "5s"
        timeout  = "1s"
        check_restart { grace = "9s" }
      }
    }

    task "main" {
      driver = "docker"
      config {
        image      = "example"
        pids_limit = 100
      }
      restart { delay = "1s" }
      resources { cores = 1 }
      identity { env = true }
      service { provider = "consul" }
      volume_mount {
        volume      = "data"
        destination = "/data"
      }
      artifact {
        source = "https://example.com/a/b.txt"
        mode   = "file"
      }
      artifact { source = "https://example.com/c.zip" }
      template {
        data          = "x"
        destination   = "local/x"
        change_mode   = "signal"
        change_signal = "sigusr1"
      }
      template {
        data        = "y"
        destination = "local/y"
        change_mode = "script"
        change_script { command = "true" }
      }
    }
  }
}
