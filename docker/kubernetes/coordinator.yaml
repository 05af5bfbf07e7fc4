# The coordinator. Its kit comes from a secret; see docs/deployment.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fedwarden-coordinator
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 20Gi }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fedwarden-coordinator
spec:
  backoffLimit: 20
  template:
    metadata:
      labels: { app: fedwarden-coordinator }
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # A kit holds its party's state, so it moves from the secret to the volume, once.
        - name: kit
          image: fedwarden-coordinator:0.3.0
          command:
            - sh
            - -ec
            - |
              [ -d /state/kit ] && exit
              install -d -m 700 /state/new
              install -m 600 /secret/* /state/new
              mv /state/new /state/kit
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /state }
            - { name: secret, mountPath: /secret, readOnly: true }
      containers:
        - name: coordinator
          image: fedwarden-coordinator:0.3.0
          args: [coordinator, /state/kit, --log, json]
          securityContext: *unprivileged
          readinessProbe:
            exec: { command: [fedwarden, health, /state/kit] }
            periodSeconds: 10
            timeoutSeconds: 10
          ports:
            - { name: grpc, containerPort: 8470 }
          resources:
            requests: { cpu: "1", memory: 512Mi }
          volumeMounts:
            - { name: state, mountPath: /state }
      volumes:
        - name: state
          persistentVolumeClaim: { claimName: fedwarden-coordinator }
        - name: secret
          secret: { secretName: fedwarden-coordinator, defaultMode: 0440 }
---
# It must pass TCP through: a balancer that ends TLS would hide the clients' certificates.
apiVersion: v1
kind: Service
metadata:
  name: fedwarden-coordinator
spec:
  type: LoadBalancer
  selector: { app: fedwarden-coordinator }
  ports:
    - { port: 8470, targetPort: grpc }
