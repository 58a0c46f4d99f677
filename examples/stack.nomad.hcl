# Two web servers behind a proxy on port 8080. It needs nothing but Taskward, and Perl, which every Debian system has.
#
#   taskward run examples/stack.nomad.hcl
#   curl localhost:8080
#   taskward run examples/stack.nomad.hcl --var release=2   # starts a canary
#   taskward deployment promote stack

variable "release" {
  default = "1"
}

job "stack" {
  update {
    min_healthy_time = "1s"
  }

  group "web" {
    count = 2

    network {
      port "http" {}
    }

    # A new version first runs once beside the old ones, and goes no further until you promote it.
    update {
      canary      = 1
      auto_revert = true
    }

    # The proxy sends requests only to servers with the tag `live`, so a canary gets none.
    service {
      provider    = "nomad"
      name        = "stack-web"
      port        = "http"
      tags        = ["live"]
      canary_tags = ["canary"]

      check {
        type     = "http"
        path     = "/"
        interval = "1s"
        timeout  = "1s"
      }
    }

    # A server leaves the proxy this long before it is stopped.
    shutdown_delay = "2s"

    task "server" {
      driver = "exec"

      config {
        command = "perl"
        args = ["-MIO::Socket::IP", "-e", <<-PERL
          $| = 1;
          $SIG{PIPE} = "IGNORE";
          my $server = IO::Socket::IP->new(LocalAddr => $ENV{NOMAD_ADDR_http}, Listen => 16, ReuseAddr => 1)
            or die "bind: $@\n";
          print "release ${var.release} is listening on $ENV{NOMAD_ADDR_http}\n";
          while (my $client = $server->accept) {
            while (<$client>) { last if /^\s*$/ }
            print $client "HTTP/1.0 200 OK\r\n\r\nRelease ${var.release}, from $ENV{NOMAD_ALLOC_NAME}\n";
          }
          PERL
        ]
      }

      resources {
        memory = 32
      }
    }
  }

  group "proxy" {
    network {
      port "http" {
        static = 8080
      }
    }

    task "proxy" {
      driver = "exec"

      # It reads the list of servers for each request, and tries them in random order.
      config {
        command = "perl"
        args = ["-MIO::Socket::IP", "-MList::Util=shuffle", "-e", <<-PERL
          $SIG{PIPE} = "IGNORE";
          my $proxy = IO::Socket::IP->new(LocalPort => $ENV{NOMAD_PORT_http}, LocalHost => "0.0.0.0", Listen => 16, ReuseAddr => 1)
            or die "bind: $@\n";
          while (my $client = $proxy->accept) {
            my ($request, $server) = ("");
            while (<$client>) { $request .= $_; last if /^\s*$/ }
            open(my $list, "<", "local/servers") or die "open: $!\n";
            $server ||= IO::Socket::IP->new($_) for shuffle(map { split } <$list>);
            print $server $request if $server;
            print $client $server ? <$server> : "HTTP/1.0 503 No server is up\r\n\r\n";
          }
          PERL
        ]
      }

      # Taskward writes this file again whenever a server comes or goes. A real proxy, such as nginx, would have
      # `change_mode = "signal"` here.
      template {
        destination = "local/servers"
        change_mode = "noop"
        data        = <<-EOT
          {{ range nomadService "live.stack-web" }}{{ .Address }}:{{ .Port }}
          {{ end }}
        EOT

        # The default of 5 s would outlast a server's shutdown_delay.
        wait {
          min = "100ms"
          max = "500ms"
        }
      }

      # The deployment waits until a request through the proxy succeeds.
      service {
        provider = "nomad"
        name     = "stack-proxy"
        port     = "http"

        check {
          type     = "http"
          path     = "/"
          interval = "1s"
          timeout  = "1s"
        }
      }

      resources {
        memory = 32
      }
    }
  }
}
