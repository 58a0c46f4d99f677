# A container that serves the files of a host volume named `site`, and notes each of its starts there. It needs Docker.

variable "image" {
  default = "busybox:1.36"
}

job "container" {
  group "site" {
    # Taskward picks a free port of the host, and Docker forwards that to the container's port 80.
    network {
      port "http" {
        to = 80
      }
    }

    volume "site" {
      type   = "host"
      source = "site"
    }

    task "httpd" {
      driver = "docker"

      config {
        image   = var.image
        ports   = ["http"]
        init    = true
        command = "sh"
        args    = ["-c", "echo started >> /site/index.html; exec busybox httpd -f -h /site"]
      }

      volume_mount {
        volume      = "site"
        destination = "/site"
      }

      resources {
        memory = 32
      }
    }
  }
}
