# Every block and attribute at least once. The values are distinct, not sensible.
job "every-field" {
  region      = "region-2"
  namespace   = "namespace-3"
  id          = "id-4"
  name        = "name-5"
  type        = "type-6"
  priority    = 7
  all_at_once = true
  datacenters = ["a", "b"]
  node_pool   = "node-pool-10"

  constraint {
    attribute = "attribute-23"
    value     = "value-24"
    operator  = "operator-25"
  }

  affinity {
    attribute = "attribute-26"
    value     = "value-27"
    operator  = "operator-28"
    weight    = 29
  }

  group "group" {
    count                        = 30
    shutdown_delay               = "45s"
    stop_after_client_disconnect = "46s"
    max_client_disconnect        = "47s"
    prevent_reschedule_on_lost   = true

    constraint {
      attribute = "attribute-51"
    }

    affinity {
      attribute = "attribute-54"
    }

    task "task" {
      driver         = "driver-58"
      user           = "user-59"
      kill_timeout   = "69s"
      leader         = true
      shutdown_delay = "79s"
      kill_signal    = "kill-signal-80"
      kind           = "kind-81"

      lifecycle {
        hook    = "hook-87"
        sidecar = true
      }

      config {
        key = "value"
      }

      constraint {
        attribute = "attribute-89"
      }

      affinity {
        attribute = "attribute-92"
      }

      env {
        key = "value"
      }

      service {
        name                = "name-96"
        tags                = ["a", "b"]
        canary_tags         = ["a", "b"]
        enable_tag_override = true
        port                = "port-3"
        address_mode        = "address-mode-4"
        address             = "address-5"
        task                = "task-12"
        on_update           = "on-update-13"
        provider            = "provider-16"
        cluster             = "cluster-17"
        kind                = "kind-18"

        check {
          name                     = "name-19"
          type                     = "type-20"
          command                  = "command-21"
          args                     = ["a", "b"]
          path                     = "path-23"
          protocol                 = "protocol-24"
          port                     = "port-25"
          expose                   = true
          address_mode             = "address-mode-27"
          advertise                = "advertise-28"
          interval                 = "29s"
          timeout                  = "30s"
          initial_status           = "initial-status-31"
          notes                    = "notes-32"
          tls_server_name          = "tls-server-name-33"
          tls_skip_verify          = true
          method                   = "method-36"
          grpc_service             = "grpc-service-38"
          grpc_use_tls             = true
          task                     = "task-40"
          success_before_passing   = 41
          failures_before_critical = 42
          failures_before_warning  = 43
          body                     = "body-44"
          on_update                = "on-update-45"

          header {
            key = ["value"]
          }

          check_restart {
            limit           = 46
            grace           = "47s"
            ignore_warnings = true
          }
        }

        check_restart {
          limit = 49
        }

        connect {
          native = true

          gateway {
            proxy {
              connect_timeout                     = "60s"
              envoy_gateway_bind_tagged_addresses = true
              envoy_gateway_no_default_bind       = true
              envoy_dns_discovery_type            = "envoy-dns-discovery-type-64"

              envoy_gateway_bind_addresses "envoy_gateway_bind_addresses" {
                address = "address-66"
                port    = 67
              }

              config {
                key = "value"
              }
            }

            ingress {
              tls {
                enabled         = true
                tls_min_version = "tls-min-version-71"
                tls_max_version = "tls-max-version-72"
                cipher_suites   = ["a", "b"]

                sds {
                  cluster_name  = "cluster-name-75"
                  cert_resource = "cert-resource-76"
                }
              }

              listener {
                port     = 77
                protocol = "protocol-78"

                service {
                  name                    = "name-80"
                  hosts                   = ["a", "b"]
                  max_connections         = 85
                  max_pending_requests    = 86
                  max_concurrent_requests = 87

                  tls {
                    enabled = true
                  }

                  request_headers {
                    remove = ["a", "b"]

                    add {
                      key = "value"
                    }

                    set {
                      key = "value"
                    }
                  }

                  response_headers {
                    remove = ["a", "b"]
                  }
                }
              }
            }

            terminating {
              service {
                name      = "name-3"
                ca_file   = "ca-file-4"
                cert_file = "cert-file-5"
                key_file  = "key-file-6"
                sni       = "sni-7"
              }
            }

            mesh {}
          }

          sidecar_service {
            tags                      = ["a", "b"]
            port                      = "port-9"
            disable_default_tcp_check = true

            proxy {
              local_service_address = "local-service-address-13"
              local_service_port    = 14

              expose {
                path {
                  path            = "path-20"
                  protocol        = "protocol-21"
                  local_path_port = 22
                  listener_port   = "listener-port-23"
                }
              }

              upstreams {
                destination_name       = "destination-name-24"
                destination_namespace  = "destination-namespace-25"
                destination_peer       = "destination-peer-26"
                destination_partition  = "destination-partition-27"
                destination_type       = "destination-type-28"
                local_bind_port        = 29
                datacenter             = "datacenter-30"
                local_bind_address     = "local-bind-address-31"
                local_bind_socket_path = "local-bind-socket-path-32"
                local_bind_socket_mode = "local-bind-socket-mode-33"

                mesh_gateway {
                  mode = "mode-36"
                }

                config {
                  key = "value"
                }
              }

              transparent_proxy {
                uid                    = "uid-37"
                outbound_port          = 38
                exclude_inbound_ports  = ["a", "b"]
                exclude_outbound_ports = [40]
                exclude_outbound_cidrs = ["a", "b"]
                exclude_uids           = ["a", "b"]
                no_dns                 = true
              }

              config {
                key = "value"
              }
            }

            meta {
              key = "value"
            }
          }

          sidecar_task {
            name           = "name-44"
            driver         = "driver-45"
            user           = "user-46"
            kill_timeout   = "51s"
            shutdown_delay = "53s"
            kill_signal    = "kill-signal-54"

            config {
              key = "value"
            }

            env {
              key = "value"
            }

            resources {
              cpu        = 57
              cores      = 58
              memory     = 59
              memory_max = 60
              disk       = 61
              secrets    = 65
              iops       = 66

              network {
                mode     = "mode-67"
                device   = "device-68"
                cidr     = "cidr-69"
                ip       = "ip-70"
                hostname = "hostname-74"
                mbits    = 75

                dns {
                  servers  = ["a", "b"]
                  searches = ["a", "b"]
                  options  = ["a", "b"]
                }

                port "port" {
                  static           = 80
                  to               = 81
                  host_network     = "host-network-82"
                  ignore_collision = true
                }

                cni {
                  args = { a = "b" }
                }
              }

              device "device" {
                count = 85

                constraint {
                  attribute = "attribute-88"
                }

                affinity {
                  attribute = "attribute-91"
                }
              }

              numa {
                affinity = "affinity-95"
                devices  = ["a", "b"]
              }
            }

            meta {
              key = "value"
            }

            logs {
              max_files     = 97
              max_file_size = 1
              enabled       = true
              disabled      = true
            }

            volume_mount {
              volume           = "volume-4"
              destination      = "destination-5"
              read_only        = true
              propagation_mode = "propagation-mode-7"
              selinux_label    = "selinux-label-8"
            }

            identity {
              name          = "name-9"
              aud           = ["a", "b"]
              change_mode   = "change-mode-11"
              change_signal = "change-signal-12"
              env           = true
              file          = true
              filepath      = "filepath-15"
              service_name  = "service-name-16"
              ttl           = "17s"
            }
          }
        }

        meta {
          key = "value"
        }

        canary_meta {
          key = "value"
        }

        tagged_addresses {
          key = "value"
        }

        identity {
          name = "name-18"
        }

        weights {
          passing = 27
          warning = 28
        }
      }

      resources {
        cpu = 29
      }

      restart {
        interval         = "39s"
        attempts         = 40
        delay            = "41s"
        mode             = "mode-42"
        render_templates = true
      }

      meta {
        key = "value"
      }

      logs {
        max_files = 44
      }

      artifact {
        source      = "source-48"
        mode        = "mode-51"
        insecure    = true
        destination = "destination-53"
        chown       = true

        options {
          key = "value"
        }

        headers {
          key = "value"
        }
      }

      vault {
        policies               = ["a", "b"]
        role                   = "role-56"
        namespace              = "namespace-57"
        cluster                = "cluster-58"
        env                    = true
        disable_file           = true
        change_mode            = "change-mode-61"
        change_signal          = "change-signal-62"
        allow_token_expiration = true
      }

      consul {
        namespace = "namespace-64"
        cluster   = "cluster-65"
        partition = "partition-66"
      }

      template {
        source               = "source-67"
        destination          = "destination-68"
        data                 = "data-69"
        change_mode          = "change-mode-70"
        change_signal        = "change-signal-72"
        once                 = true
        splay                = "74s"
        perms                = "perms-75"
        uid                  = 76
        gid                  = 77
        left_delimiter       = "left-delimiter-78"
        right_delimiter      = "right-delimiter-79"
        env                  = true
        vault_grace          = "81s"
        error_on_missing_key = true

        change_script {
          command       = "command-84"
          args          = ["a", "b"]
          timeout       = "86s"
          fail_on_error = true
        }

        wait {
          min = "88s"
          max = "89s"
        }
      }

      dispatch_payload {
        file = "file-90"
      }

      volume_mount {
        volume = "volume-91"
      }

      csi_plugin {
        id                     = "id-96"
        type                   = "type-97"
        mount_dir              = "mount-dir-1"
        stage_publish_base_dir = "stage-publish-base-dir-2"
        health_timeout         = "3s"
      }

      scaling "cpu" {
        min     = 4
        max     = 5
        enabled = true

        policy {
          key = "value"
        }
      }

      secret "secret" {
        provider = "provider-9"
        path     = "path-10"

        config {
          key = "value"
        }

        env {
          key = "value"
        }
      }

      identity {
        name = "name-13"
      }

      action "action" {
        command = "command-22"
        args    = ["a", "b"]
      }

      schedule {
        cron {
          start    = "start-25"
          end      = "end-26"
          timezone = "timezone-27"
        }
      }
    }

    spread {
      attribute = "attribute-28"
      weight    = 29

      target "target" {
        percent = 31
      }
    }

    volume "volume" {
      type            = "type-32"
      source          = "source-33"
      read_only       = true
      sticky          = true
      access_mode     = "access-mode-36"
      attachment_mode = "attachment-mode-37"
      per_alloc       = true

      mount_options {
        fs_type     = "fs-type-40"
        mount_flags = ["a", "b"]
      }
    }

    restart {
      interval = "42s"
    }

    disconnect {
      lost_after           = "47s"
      stop_on_client_after = "48s"
      replace              = true
      reconcile            = "reconcile-50"
    }

    reschedule {
      attempts       = 51
      interval       = "52s"
      delay          = "53s"
      delay_function = "delay-function-54"
      max_delay      = "55s"
      unlimited      = true
    }

    ephemeral_disk {
      sticky  = true
      migrate = true
      size    = 59
    }

    update {
      stagger           = "60s"
      max_parallel      = 61
      health_check      = "health-check-62"
      min_healthy_time  = "63s"
      healthy_deadline  = "64s"
      progress_deadline = "65s"
      canary            = 66
      auto_revert       = true
      auto_promote      = true
    }

    migrate {
      max_parallel     = 69
      health_check     = "health-check-70"
      min_healthy_time = "71s"
      healthy_deadline = "72s"
    }

    network {
      mode = "mode-73"
    }

    meta {
      key = "value"
    }

    service {
      name = "name-83"
    }

    scaling {
      min     = 6
      max     = 7
      enabled = true

      policy {
        key = "value"
      }
    }

    consul {
      namespace = "namespace-11"
    }
  }

  update {
    stagger = "14s"
  }

  multiregion {
    strategy {
      max_parallel = 25
      on_failure   = "on-failure-26"
    }

    region "region" {
      count       = 27
      datacenters = ["a", "b"]
      node_pool   = "node-pool-29"

      meta {
        key = "value"
      }
    }
  }

  spread {
    attribute = "attribute-31"
  }

  periodic {
    enabled          = true
    cron             = "cron-35"
    crons            = ["a", "b"]
    prohibit_overlap = true
    time_zone        = "time-zone-38"
  }

  parameterized {
    payload       = "payload-39"
    meta_required = ["a", "b"]
    meta_optional = ["a", "b"]
  }

  reschedule {
    attempts = 42
  }

  migrate {
    max_parallel = 48
  }

  meta {
    key = "value"
  }

  ui {
    description = "description-52"

    link {
      label = "label-54"
      url   = "url-55"
    }
  }
}
