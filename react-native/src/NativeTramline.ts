// React Native generates the module's C++ base class from this file.
import { type CodegenTypes, type TurboModule, TurboModuleRegistry } from 'react-native'

export interface Spec extends TurboModule {
  getBinding(): CodegenTypes.UnsafeObject
}

export default TurboModuleRegistry.get<Spec>('NativeTramline')
