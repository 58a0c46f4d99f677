# A server binds the port that Taskward leased for it, a client makes one request, and both end.
# They are in Perl only because every Debian system has it.

variable "name" {
  type    = string
  default = "world"
}

job "hello" {
  type = "batch"

  group "hello" {
    network {
      port "http" {}
    }

    restart {
      attempts = 0
    }

    task "server" {
      driver = "raw_exec"

      config {
        command = "perl"
        args = ["-MIO::Socket::IP", "-e", <<-PERL
          $| = 1;
          my $server = IO::Socket::IP->new(LocalAddr => $ENV{NOMAD_ADDR_http}, Listen => 1) or die "bind: $@\n";
          print "listening on $ENV{NOMAD_ADDR_http}\n";
          my $client = $server->accept;
          print "serving ", scalar <$client>;
          while (<$client>) { last if /^\s*$/ }
          print $client "HTTP/1.0 200 OK\r\n\r\nHello, ${var.name}!\n";
          PERL
        ]
      }
    }

    task "client" {
      driver = "raw_exec"

      config {
        command = "perl"
        args = ["-MIO::Socket::IP", "-e", <<-PERL
          my $server;
          select(undef, undef, undef, 0.05) until $server = IO::Socket::IP->new($ENV{NOMAD_ADDR_http});
          print $server "GET / HTTP/1.0\r\n\r\n";
          print((<$server>)[-1]);
          PERL
        ]
      }
    }
  }
}
