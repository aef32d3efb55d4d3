// Package deploy has no code. Its tests check the deployment files beside it.
package deploy
