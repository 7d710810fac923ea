#import <ReactCommon/RCTTurboModule.h>

#import "NativeTramline.h"

// package.json registers this class with React Native.
@interface TramlineProvider : NSObject <RCTModuleProvider>
@end

@implementation TramlineProvider

- (std::shared_ptr<facebook::react::TurboModule>)getTurboModule:(const facebook::react::ObjCTurboModule::InitParams &)params {
    return std::make_shared<facebook::react::NativeTramline>(params.jsInvoker);
}

@end
