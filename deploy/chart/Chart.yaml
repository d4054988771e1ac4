apiVersion: v2
name: kueueui
description: A dashboard that tells people why their Kueue job is pending
version: 0.1.0
appVersion: 0.1.0
