# A service that runs until it is stopped: two small web servers, each on a port that Taskward leases.
# They are in Perl only because every Debian system has it.

variable "greeting" {
  type    = string
  default = "Hello"
}

job "web" {
  group "web" {
    count = 2

    network {
      port "http" {}
    }

    # A server counts as healthy only once it answers.
    service {
      provider = "nomad"
      port     = "http"

      check {
        type     = "http"
        path     = "/"
        interval = "2s"
        timeout  = "1s"
      }
    }

    update {
      min_healthy_time = "1s"
    }

    task "server" {
      driver = "raw_exec"

      config {
        command = "perl"
        args = ["-MIO::Socket::IP", "-e", <<-PERL
          $| = 1;
          my $server = IO::Socket::IP->new(LocalAddr => $ENV{NOMAD_ADDR_http}, Listen => 16, ReuseAddr => 1)
            or die "bind: $@\n";
          print "listening on $ENV{NOMAD_ADDR_http}\n";
          while (my $client = $server->accept) {
            while (<$client>) { last if /^\s*$/ }
            print $client "HTTP/1.0 200 OK\r\n\r\n${var.greeting} from $ENV{NOMAD_ALLOC_NAME}\n";
          }
          PERL
        ]
      }

      resources {
        memory = 32
      }
    }
  }
}
