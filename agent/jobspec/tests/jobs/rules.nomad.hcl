# Shorthands, inheritance, explicit zeros, and the shapes that a driver's config takes.
locals {
  labels = "replaced below"
}

locals {
  labels = { team = "web" }
}

job "rules" {
  datacenters = []
  priority    = "70"
  all_at_once = "false"
  region      = null
  meta        = { "a.b" = 1, c = true }

  periodic { crons = ["0 * * * *"] }
  vault { role = "job" }
  secret "shared" { path = "a" }

  constraint { distinct_hosts = false }
  constraint { distinct_property = meta.rack }
  constraint { version = ">= 1" }
  constraint { semver = ">= 1" }
  constraint { regexp = "^a" }
  constraint { set_contains = "a,b" }
  constraint { is_set = "a" }
  constraint { value = null }
  affinity { set_contains_any = "a" }
  affinity { set_contains_all = "a" }
  affinity { weight = -50 }

  group "first" {
    count = 0
    meta  = local.labels
    vault { env = false }
    secret "group" { path = "b" }

    restart {
      attempts = 0
      delay    = 1500
      interval = "1h2m3.5s"
    }
    network {
      port "fixed" { static = 80 }
      port "free" {}
      port "mapped" { to = -1 }
    }
    network {
      reserved_ports "old" { static = 81 }
    }
    task "plain" {
      driver = "docker"
      env    = { PORT = NOMAD_PORT_free }
      identity {}
      scaling "MEM" {}
      template {
        destination = "local/a"
        change_script {}
      }
      config {
        in_place   = { a = { b = 1 } }
        from_local = local.labels
        wrapped    = ({ a = 1 })
        listed     = [{ a = 1 }]
        nothing    = null
        numbers    = [1.5, 1e3, -2, 1e30]
        mount { target = null }
        mount {
          options { labels = { a = "b" } }
        }
        labelled "a" b { c = 1 }
      }
    }
    task "own" {
      driver = "exec"
      vault {}
      secret "own" { path = "c" }
      identity { name = "other" }
      identity { name = "default" }
      env {}
      resources {
        network {
          port "legacy" { static = 82 }
        }
      }
    }
  }

  task "alone" {
    driver = "raw_exec"
  }
}
