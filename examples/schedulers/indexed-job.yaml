# Two nodes as a Kubernetes Indexed Job. The headless Service gives each pod a name that the other can resolve.
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 10
  podFailurePolicy:
    rules:
      - action: Ignore  # a pre-empted pod is replaced, and does not count
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore  # nor do the other pods, which save and stop with it
        onExitCodes: {operator: In, values: [143]}
      - action: FailJob  # but for 75 (a host was lost) and 137 (killed), it would fail again
        onExitCodes: {operator: NotIn, values: [75, 137]}
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 180  # longer than --grace
      containers:
        - name: train
          image: IMAGE  # with CANN, MindSpore and msctx
          workingDir: /job  # mount job.yaml and its output folder here, shared by all pods
          command: [bash, -c, "source /usr/local/Ascend/ascend-toolkit/set_env.sh && exec msctx launch job.yaml --max-restarts 3 --grace 150"]
          resources:
            limits: {huawei.com/Ascend910: 8}
          env: [{name: NNODES, value: "2"}]
