image:
  # Required, with its tag or digest. No image is published: build one and push it.
  name: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# In place of RELEASE-onnxserve, for the names of all objects.
fullnameOverride: ""

# At least one of demo, buckets, hub and volume is required.
models:
  demo: false
  # Such as s3://models/prod, gs://... or az://..., or NAME=s3://... See secrets.bucket.
  buckets: []
  # Such as hf://Xenova/all-MiniLM-L6-v2, or NAME=hf://... Each pod downloads its own.
  hub: []
  # Any volume source that holds a folder of models, such as
  # {persistentVolumeClaim: {claimName: models}}.
  volume: {}
  subPath: ""
  # Uploads need false.
  readOnly: true

# Names of Secrets that already exist, so that no secret is kept in a release's values.
secrets:
  apiKeys: ""     # Its entry `keys` has one key on each line.
  adminTokens: "" # Its entry `tokens`, likewise.
  hubToken: ""    # Its entry `token` is a Hugging Face token.
  bucket: ""      # Its entries are variables, such as AWS_ACCESS_KEY_ID.
  tls: ""         # Of type kubernetes.io/tls; for both ports.

# Seconds that a stopping pod goes on serving, while the cluster takes it out of the Service.
drainDelay: 10
# Seconds that requests in flight then have to finish.
drainTimeout: 30
# A Service balances connections, not calls, so clients are asked to reconnect after this many
# seconds.
maxConnectionAge: 60
# Seconds that a pod may take to download and load its models, before its rollout counts as failed.
startupTimeout: 600
# A new pod is not ready while any model fails to load, so a rollout stops at a bad one.
strictReadiness: true

# More flags, such as ["--workers=2"], and variables in a container's form.
extraArgs: []
extraEnv: []
extraEnvFrom: []
# Each in Kubernetes's own form. The volume of models.volume is named `models`.
extraVolumes: []
extraVolumeMounts: []
initContainers: []
extraContainers: []

replicas: 2
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Percent of the CPU request.
  targetCPU: 70
disruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  type: ClusterIP
  httpPort: 8001
  grpcPort: 50051
  annotations: {}

# The prefix under which a proxy offers REST, such as /ml. It need not take that off.
rootPath: ""
# The addresses or networks of proxies whose X-Forwarded-For is believed, such as [10.0.0.0/8].
forwardedAllowIps: []
ingress:
  enabled: false
  className: ""
  annotations: {}
  # Such as [{host: models.example.com}]. A host may list `paths`, each with a path and a pathType.
  # Without them it has rootPath.
  hosts: []
  tls: []
# The same for the gRPC port. Most controllers need TLS for it, and an annotation such as
# nginx.ingress.kubernetes.io/backend-protocol: GRPC.
grpcIngress:
  enabled: false
  className: ""
  annotations: {}
  hosts: []
  tls: []

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  # Those by which your Prometheus selects monitors.
  labels: {}
  interval: ""
  scrapeTimeout: ""
  # With secrets.apiKeys, the {name, key} of a Secret's entry that holds just one of those keys.
  keySecret: {}
  # With secrets.tls, such as {serverName: models.example.com}.
  tlsConfig: {}
  relabelings: []
  metricRelabelings: []

# The server sizes its threads and memory caps from the limits.
resources:
  requests: {cpu: "1", memory: 2Gi}
  limits: {cpu: "2", memory: 2Gi}
# Any volume source for /tmp, which holds downloads and a copy of each model; else an emptyDir.
scratch: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# An account that already exists, such as one that may read a bucket.
serviceAccountName: ""
# The server never calls Kubernetes, but a container of yours may.
automountServiceAccountToken: false
priorityClassName: ""
runtimeClassName: ""
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
