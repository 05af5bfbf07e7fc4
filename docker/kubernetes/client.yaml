# One site's client, in that site's own cluster. It needs a secret with its kit, and a volume claim
# `fedwarden-data` with task.py and the data; see docs/deployment.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fedwarden-client
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 20Gi }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fedwarden-client
spec:
  backoffLimit: 20
  template:
    metadata:
      labels: { app: fedwarden-client }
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
          image: fedwarden-client:0.3.0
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
        - name: client
          image: fedwarden-client:0.3.0
          args: [client, /state/kit, --task, "/data/task.py:make_task", --wait, "3600", --log, json]
          securityContext: *unprivileged
          readinessProbe:
            exec: { command: [fedwarden, health, /state/kit] }
            periodSeconds: 10
            timeoutSeconds: 10
          workingDir: /data
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: state, mountPath: /state }
            - { name: data, mountPath: /data, readOnly: true }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: state
          persistentVolumeClaim: { claimName: fedwarden-client }
        - name: secret
          secret: { secretName: fedwarden-client, defaultMode: 0440 }
        - name: data
          persistentVolumeClaim: { claimName: fedwarden-data }
        - name: shm # For DataLoader workers.
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
